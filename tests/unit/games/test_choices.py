import copy
import os
import signal

import pytest

from helpers import settings_for
from listing_games import Gamble, Menu, Pick, Race, RaceToSix
from playtune import GRPO, SFT, ConfigError, Recipe, Step, TrainingStopped
from playtune.config.resolve import resolve
from playtune.games.conformance import check_conformance
from playtune.games.loading import load_guarded_game
from playtune.games.loop import Decision, Table, play_seated
from playtune.games.random_play import RandomPlay
from playtune.games.visits import visits_in
from playtune.plan import make_plan

ASKED = {0: [{"role": "user", "content": "?"}]}


def opening(choices):
    class Listing(Menu):
        def match(self, split, seed):
            match = Pick("?", {})
            match.begin = lambda: Step(ASKED, choices=choices)
            return match

    return load_guarded_game(Listing(), {}, 0).match("train", 0).begin()


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        (["a", "b"], "not {seat: .answers.}"),
        ([], "not {seat: .answers.}"),
        ({1: ["a"]}, "for seats that move"),
        ({0: "ab"}, "not a list of at least one text"),
        ({0: {"a", "b"}}, "not a list"),
        ({0: []}, "at least one"),
        ({0: [1, 2]}, "text"),
        ({0: ["a", " "]}, "empty choice"),
        ({0: list(map(str, range(4097)))}, "the limit is 4,096"),
    ],
)
def test_bad_choices_are_refused_with_their_cause(choices, cause):
    with pytest.raises(TrainingStopped, match=cause):
        opening(choices)


def test_a_choice_that_is_listed_twice_counts_once():
    assert opening({0: ["b", "a", "b"]}).choices == {0: ("b", "a")}


def racing(kind):
    class Racing(RaceToSix):
        def match(self, split, seed):
            return kind(0)

    return load_guarded_game(Racing(), {}, 0)


def test_conformance_finds_a_listed_move_that_the_game_rejects():
    class Wrong(Race):
        def begin(self):
            step = super().begin()
            return Step(step.observations, choices={self.seat: ["1", "2", "3"]})

    with pytest.raises(TrainingStopped, match=r"rejects '3' .* `choices`"):
        list(check_conformance(racing(Wrong)))


def test_a_fault_in_the_opening_is_not_taken_for_a_lack_of_opponents():
    class Misspelt(Race):
        def begin(self):
            return self.ask()

    with pytest.raises(TrainingStopped, match="no attribute 'ask'"):
        list(check_conformance(racing(Misspelt)))


def test_conformance_finds_a_copy_that_loses_its_state_and_allows_for_luck():
    class Forgetful(Race):
        def copy(self, rng):
            other = Race(-9)
            other.seat = self.seat
            return other

    with pytest.raises(TrainingStopped, match="continues differently"):
        list(check_conformance(racing(Forgetful)))
    assert any("copy" in e for e in check_conformance(load_guarded_game("frozen_lake", {}, 0)))


def test_conformance_finds_a_copy_that_shares_its_state():
    class Copying(Race):
        def copy(self, rng):
            return copy.copy(self)

    class Sharing(Copying):
        def __init__(self, total):
            self.totals = []
            super().__init__(total)

        total = property(lambda s: s.totals[-1], lambda s, total: s.totals.append(total))

    assert any("copy" in passed for passed in check_conformance(racing(Copying)))
    with pytest.raises(TrainingStopped, match="`copy`"):
        list(check_conformance(racing(Sharing)))


@pytest.mark.parametrize(("count", "found"), [(1, 1), (8, 8), (64, 64), (65, 0), (10**9, 0)])
def test_drawing_finds_all_moves_of_random_or_none(count, found):
    play, match = RandomPlay(lambda _, __, rng: str(rng.randrange(count))), Pick("?", {})
    match.begin = lambda: Step(ASKED)
    for number in range(10):
        decision = Decision([{"role": "user", "content": str(number)}], 0, Table(0, match, 1))
        assert set(play.moves(decision)) == set(map(str, range(found)))


def suited(game, profile="cpu", **flags):
    settings = resolve(Recipe(game=game), "mine", profile, list(flags.items()))
    return settings, *settings.stages


def test_a_game_without_secrets_gets_playouts_and_meets_random_too():
    settings, sft, play = suited(RaceToSix())
    assert (sft.steps, settings.eval_temperature, settings.max_answer_tokens) == (0, 0, 3)
    assert play.playouts and play.opponents == ["self", "random"]


@pytest.mark.parametrize("name", ["kuhn_poker", "matrix_rps"])
def test_a_game_of_hidden_moves_or_cards_gets_self_play_that_settles(name):
    settings, _, play = suited("openspiel", **{"game.name": name})
    assert (play.opponents, play.playouts, settings.eval_temperature) == (["self"], 0, 1)
    assert play.kl_weight and play.kl_renew_every and play.momentum_for(2) == 0


@pytest.mark.parametrize(("declared", "playouts"), [(None, False), (True, True), (False, False)])
def test_deals_that_never_recur_count_as_hidden_unless_the_game_says_otherwise(declared, playouts):
    class Dealt(Race):
        def begin(self):
            step = super().begin()
            step.observations[self.seat][-1]["content"] += f" You hold {self.hands[self.seat]}."
            return step

    class Cards(RaceToSix):
        perfect_information = declared

        def match(self, split, seed):
            match = Dealt(0)
            match.hands = seed, -seed
            return match

    assert bool(suited(Cards())[2].playouts) == playouts


def test_a_free_turn_keeps_its_room_and_its_warm_start():
    class Haggling(Pick):
        def begin(self):
            return Step(ASKED)

        def step(self, moves):
            self.step = super().step
            return super().begin()

    class Market(Menu):
        def match(self, split, seed):
            return Haggling("Buy?", {"hi": 1, "no": 0})

        def opponents(self):
            return {"random": lambda *_: "hi"}

    settings, sft, _ = suited(Market())
    assert sft.steps and settings.max_answer_tokens == 64


def test_the_suited_settings_make_way_for_a_chosen_method():
    muon, adamw = (suited(Menu(), **{"grpo.optimizer": e})[2] for e in ("muon", "adamw"))
    assert muon.learning_rate == pytest.approx(6 * adamw.learning_rate)
    settings, sft, play = suited(Menu(), **{"grpo.legal_moves": "off"})
    assert sft.steps and not play.playouts and make_plan(settings)
    assert suited("frozen_lake", **{"sft.teacher": "expert"})[1].steps


@pytest.mark.parametrize(("words", "on_cpu"), [(10, 1024), (200, 512)])
def test_long_prompts_that_never_recur_get_fewer_final_games_on_a_cpu(words, on_cpu):
    class Wordy(Menu):
        def match(self, split, seed):
            return Pick(f"{seed}" + " fox" * words, {"yes": 1, "no": 0})

    assert [suited(Wordy(), each)[0].final_games for each in ("cpu", "l40s")] == [on_cpu, 1024]


def test_a_dilemma_is_trained_against_those_that_judge_it():
    _, _, play = suited("ipd")
    assert play.opponents == ["self", "cooperator", "defector", "tit_for_tat"]
    assert play.legal_moves == "drawn"


@pytest.mark.parametrize(("game", "warm"), [("portfolio", True), ("symbols", False)])
def test_a_game_of_open_answers_is_decoded_and_warm_started_if_it_can_be(game, warm):
    settings, sft, play = suited(game)
    assert (bool(sft.steps), play.playouts, play.legal_moves) == (warm, 0, "listed")
    make_plan(settings)


def test_flags_beat_the_suited_settings_and_a_gpu_gets_the_same_methods():
    _, _, small = suited(Gamble(), **{"steps": 7, "play.playouts": 3})
    assert (small.steps, small.playouts) == (7, 3)
    on_cpu, on_gpu = (settings_for(each, "frozen_lake").stages[1] for each in ("cpu", "l40s"))
    assert on_gpu.groups > on_cpu.groups and on_gpu.playouts and on_gpu.estimator == "position"


def test_the_expert_teaches_only_when_it_is_asked_to():
    def moves(**teacher):
        recipe = Recipe(game="openspiel", stages=[SFT(steps=8, **teacher)])
        flags = [("game.name", "nim(pile_sizes=5;0,is_misere=false)")]
        traces = make_plan(resolve(recipe, "mine", "cpu", flags)).stages[0].traces
        return {trace.content[-1]["content"] for trace in traces}

    assert moves(teacher="expert") == {"take 5 from pile 1"} and len(moves()) == 5
    with pytest.raises(ConfigError, match="expert"):
        moves(teacher="exprt")


@pytest.mark.parametrize(
    ("game", "settings", "cause"),
    [
        ("symbols", {"playouts": 4}, "need random play"),
        ("symbols", {"legal_moves": "drawn"}, "need random play"),
        ("frozen_lake", {"playouts": 4, "legal_moves": "off"}, "playouts=0"),
        ("ipd", {"playouts": 4}, "lists no"),
    ],
)
def test_playouts_that_could_do_nothing_are_refused(game, settings, cause):
    recipe = Recipe(game=game, stages=[GRPO(name="play", rewards=["payoffs"], **settings)])
    with pytest.raises(ConfigError, match=cause):
        make_plan(resolve(recipe, "mine", "cpu"))


def first_visit(game):
    play = RandomPlay.of(game)
    [match] = play_seated(game, "train", [0], [[play] * game.seats], 0)
    return next(visits_in(game, match, [0])), play


def test_a_playout_that_hangs_is_stopped_and_leaves_the_folder_as_it_was(tmp_path):
    hangs, folder = [], os.getcwd()

    class Hanging(Race):
        def step(self, moves):
            os.chdir(tmp_path)
            while hangs:
                pass
            return super().step(moves)

    class Racing(RaceToSix):
        def match(self, split, seed):
            return Hanging(0)

    visit, play = first_visit(load_guarded_game(Racing(), {}, 0.5))
    assert visit.play_out(play, "1", 0).valid and os.getcwd() == folder
    hangs.append(True)
    with pytest.raises(TrainingStopped, match=r"still running after 0\.5 s"):
        visit.play_out(play, "1", 0)
    assert os.getcwd() == folder and signal.getitimer(signal.ITIMER_REAL) == (0, 0)


@pytest.mark.parametrize("stages", [{}, {"stages": [SFT(steps=0), GRPO(name="play")]}])
@pytest.mark.parametrize(
    ("settings", "flags", "is_taught"),
    [
        ({}, {}, False),
        ({"sft.teacher": "random"}, {}, True),
        ({}, {"sft.teacher": "random"}, True),
        ({"sft.steps": 0}, {"sft.teacher": "random"}, True),
        ({"sft.teacher": "random"}, {"sft.steps": 0}, False),
        ({}, {"sft.steps": 0, "sft.teacher": "random"}, False),
    ],
)
def test_data_turns_the_warm_start_on_unless_its_steps_are_set(stages, settings, flags, is_taught):
    recipe = Recipe(game=RaceToSix(), settings=settings, **stages)
    assert bool(resolve(recipe, "race", "cpu", [*flags.items()]).stages[0].steps) == is_taught
