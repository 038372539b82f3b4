import random
from collections import Counter

import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

from playtune.games import plugins
from playtune.games.conformance import check_conformance
from playtune.games.loading import load_guarded_game
from playtune.games.loop import play, scripted_players

lake = plugins.load("game", "frozen_lake")
ROWS = ("FFHF", "FSFF", "FHFG", "FFFF")


@pytest.mark.parametrize("action", range(4))
def test_a_move_slips_as_in_gymnasium(action):
    env, theirs, ours = FrozenLakeEnv(desc=list(ROWS)), Counter(), Counter()
    for seed in range(1500):
        env.reset(seed=seed)
        theirs[env.step(action)[0]] += 1
        match = lake.Crossing(lake.lake_of(ROWS), 10, random.Random(seed))
        match.step({0: lake.MOVES[action]})
        ours[match.cell] += 1
    assert ours.keys() == theirs.keys() and ours == pytest.approx(theirs, abs=90)


def test_the_prompt_describes_the_map_and_the_cells_beside_the_player():
    views = lake.lake_of(ROWS).views
    assert views[5] == "FFHF FSFF FHFG FFFF \nGoal south east east holes down walls"
    assert views[3].endswith("Goal south south holes left walls E N")


def test_no_layout_is_in_two_splits():
    def layouts(split):
        maps = (lake.FrozenLake().match(split, seed).lake.cells for seed in range(300))
        return {cells.replace("S", "F") for cells in maps}

    train, validation, final = map(layouts, ("train", "validation", "final"))
    assert not (train & validation or train & final or validation & final) and len(final) > 200


def test_the_expert_reaches_the_exact_best_and_random_play_is_as_published():
    game = load_guarded_game("frozen_lake", {}, 0)
    list(check_conformance(game))
    players = scripted_players(game, ["expert", "random"])
    best, chance = (
        game.metrics(play(game, "train", range(600), [player], 0)) for player in players.values()
    )
    assert best["success"] == pytest.approx(best["best_success"], abs=0.05)
    assert (best["best_success"], chance["success"]) == pytest.approx((0.5, 0.22), abs=0.05)
