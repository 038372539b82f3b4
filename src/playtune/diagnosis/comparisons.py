"""Finds the causes that show when the model is compared with its baselines."""

import math
from collections.abc import Iterator

from playtune.evaluation.controls import BEST_CONSTANT, SHUFFLED_ANSWERS
from playtune.evaluation.intervals import above_zero, below_zero
from playtune.evaluation.results import EARLIER_MODELS, GREEDY_START, FinalResult
from playtune.evaluation.table import all_of, show_interval, show_share
from playtune.evaluation.verdict import (
    ahead_in_accuracy,
    ahead_of_it,
    ahead_where_valid,
    has_too_few_games,
    unbeaten,
)

# An interval whose half-width is 4 times the lead needs about 30 times as many games.
_WITHIN_REACH = 4


def met_in_training(final: FinalResult) -> Iterator[tuple[str, str]]:
    """Report that at least half of the final games were seen in training.

    A model whose answers are mostly invalid is exempt. It sees only the opening prompts, which
    training has seen too.
    """
    if final["counted"] <= final["n"] / 2 and final["valid_rate"] > 0.5:
        yield (
            "met_in_training",
            f"The model saw {show_share(final['seen'] or 0)} of the final games in training, and "
            "those do not count. Make the final split generate different games. If the game has so "
            "few situations that knowing them all is the skill, declare `closed = True` in its "
            "class.",
        )


def lost_ground(final: FinalResult) -> Iterator[tuple[str, str]]:
    leads = final.get("vs_all", final["vs"])
    accuracy = final["accuracy"]["vs"] if "accuracy" in final else {}
    if names := ahead_of_it(final):
        culprit = "RL or distillation" if "start" in names else "The warm start"
        is_one_stage = "start" in names and leads["start"] == leads.get("base")
        yield (
            "lost_ground",
            f"{'Training' if is_one_stage else culprit} left the model worse than {names[-1]}, by "
            f"{show_interval(leads[names[-1]])}. Check that its traces and rewards favour good "
            "play, or lower its learning rate.",
        )
    elif names := [name for name in ahead_where_valid(final) if leads[name]["mean"] > 0]:
        yield (
            "format_only",
            "The model gives more valid answers, but worse ones. On the games where both answers "
            f"are valid, it trails {names[0]} by "
            f"{show_interval(final['vs_both_valid'][names[0]])}. Warm-start on better play, or "
            "give the game's score more weight than the format reward.",
        )
    elif names := [n for n in EARLIER_MODELS if n in accuracy and below_zero(accuracy[n])]:
        yield (
            "wrong_answers",
            f"In accuracy on the dataset's answers, the model is behind {names[0]} by "
            f"{show_interval(accuracy[names[0]])}. The score does not require right answers, so "
            "add the reward `correct`.",
        )


def fixed_preference(final: FinalResult, advice: str) -> Iterator[tuple[str, str]]:
    lead, ties = final["vs"].get(BEST_CONSTANT), final["no_legal_move"].get(BEST_CONSTANT)
    is_repeated = lead and lead["lo"] == lead["hi"] == 0 and final["score"]["lo"] is not None
    if is_repeated and not ties and final["valid_rate"] > 0.5:
        yield (
            "fixed_preference",
            "The model ranks the legal moves in one fixed order, whatever it sees: a script with "
            f"that order reproduces all of its games. {advice}",
        )


def sharpened(final: FinalResult) -> Iterator[tuple[str, str]]:
    behind = unbeaten(final)
    if GREEDY_START in behind and not {"start", BEST_CONSTANT} & {*behind}:
        yield (
            "sharpened",
            "Training only made the model more confident in the answers that it already preferred. "
            "The starting model does as well with greedy decoding: the lead over it is "
            f"{show_interval(final['vs'][GREEDY_START])}. Use the starting model at a temperature "
            "of 0, or train on the cases that it gets wrong.",
        )


def too_few_games(final: FinalResult) -> Iterator[tuple[str, str]]:
    leads = {name: final["vs"][name] for name in unbeaten(final)}
    more = "More games help only if they differ, so a dataset needs more rows."
    if has_too_few_games(final):
        yield (
            "too_few_games",
            f"The final games are too few: only {final['units']} of them are unseen and "
            f"independent. Raise final_games. {more}",
        )
    elif leads and all(lead["mean"] > 0 for lead in leads.values()):
        margins = {name: 1 - (lead["lo"] or 0) / lead["mean"] for name, lead in leads.items()}
        name = max(margins, key=margins.__getitem__)
        valid = final["vs_both_valid"].get(name)
        if valid and above_zero(valid) and margins[name] >= 1:
            yield (
                "too_few_games",
                f"The model leads {name} by {show_interval(valid)} where both answers are valid. "
                f"But this run has seen a score of {final['range'][0]:+g}, and the final games are "
                "too few to rule out a rare game as bad as that. Raise final_games, or bring the "
                "score of an invalid answer closer to the other scores.",
            )
        elif 1 <= margins[name] <= _WITHIN_REACH:
            needed = math.ceil(2 * margins[name] ** 2) * final["n"]
            yield (
                "too_few_games",
                "The model leads every other player, but the final games are too few to prove it: "
                f"its lead over {name} is {show_interval(leads[name])}. If that lead is real, "
                f"about {needed:,} games would show it. Run `eval RUN --set final_games={needed}`. "
                f"{more}",
            )


def no_legal_move(final: FinalResult) -> Iterator[tuple[str, str]]:
    for name in unbeaten(final):
        if (ties := final.get("no_legal_move", {}).get(name, 0)) > final["n"] / 2:
            yield (
                "no_legal_move",
                f"The control {name} found no legal move in {ties} of {final['n']} games, and "
                "those count as ties. Give the game an opponent called `random`, so that the "
                "evaluation can tell good play from merely legal play.",
            )
            return


def no_better(final: FinalResult, has_trained: bool) -> Iterator[tuple[str, str]]:
    """Name the baseline that the model did not beat, for a run that shows no other cause."""
    behind = unbeaten(final) or ahead_in_accuracy(final)
    # A lead that holds where both answers are valid only needs more games, so name the other
    # baselines first.
    valid = final["vs_both_valid"]
    behind = [name for name in behind if name not in valid or not above_zero(valid[name])] or behind
    if not has_trained and "start" in behind:
        controls = [
            name for name in final["required"] if name not in (*EARLIER_MODELS, GREEDY_START)
        ]
        beaten = [name for name in controls if name not in unbeaten(final)]
        lead = f" It beats {all_of(beaten)}." if beaten else " It is not shown to beat any control."
        yield "no_gain", f"Nothing was trained, and the model is no better than its start.{lead}"
    elif blind := [name for name in (SHUFFLED_ANSWERS, BEST_CONSTANT) if name in behind]:
        yield (
            "guessing",
            f"The model's answers vary, but are not shown to beat {blind[0]}, which ignores the "
            "prompt. Check that the prompt contains the information needed for the best answer. If "
            "it does, warm-start on a teacher that uses this information, or choose a larger "
            "model.",
        )
    elif earlier := [name for name in behind if name in EARLIER_MODELS]:
        yield (
            "no_gain",
            f"Training brought no measurable gain over {all_of(earlier, 'or')}. Try three times "
            "the learning rate, or more groups per step, and watch the validation score.",
        )
    elif behind:
        yield (
            "behind_a_control",
            f"The model does not beat the control {behind[0]}: the lead is "
            f"{show_interval(final['vs'][behind[0]])}. Read the control's games in episodes/ to "
            "see what it does better. If it is meant as an upper bound, give it `required=False`.",
        )
    else:
        yield (
            "more_faults",
            "The model scores higher, but more of its answers are invalid or cut off than before. "
            "Raise max_answer_tokens or invalid_penalty.",
        )
