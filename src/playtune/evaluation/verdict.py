"""The rule for the verdict, which docs/evaluation.md states in full.

A run has `improved` if, on games that it did not see in training, the model beats every baseline
that the user could have had without this training.
"""

from collections.abc import Iterator

from playtune.evaluation.intervals import above_zero, below_zero, fewest_units, miss_at
from playtune.evaluation.results import EARLIER_MODELS, FinalResult, Verdict
from playtune.evaluation.table import all_of, describe_faults, game_title, show_interval


def judge(final: FinalResult) -> None:
    """Add the verdict and its reason to `final`.

    Both are stored, so a later change to the rule does not alter them.
    """
    final["verdict"], final["reason"] = _of_mixture(final) if "games" in final else _of_game(final)
    if "scored_by" in final:
        if "accuracy" in final:
            ending = ", so the dataset's answers must show a gain too."
        else:
            ending = ". Give the dataset a score."
        final["reason"] += (
            f" The score measures the training reward ({', '.join(final['scored_by'])}), which a "
            f"model can learn to exploit{ending}"
        )


def _of_game(final: FinalResult) -> tuple[Verdict, str]:
    if names := ahead_of_it(final):
        return "worse", f"It plays worse than {all_of(names)}."
    if doubts := list(_doubts(final)):
        return "no_evidence", " ".join(doubts)
    return "improved", f"{_on_games(final)}, it beats {all_of(final['required'])}."


def _of_mixture(final: FinalResult) -> tuple[Verdict, str]:
    games = final["games"]
    trained = {game["verdict"] for game in games.values() if game["trained"]}
    has_forgotten = any(game["verdict"] == "worse" for game in games.values())
    listed = (f"{game_title(name, game)}: {game['verdict']}" for name, game in games.items())
    reason = f"By game, {'; '.join(listed)}."
    if "worse" in trained:
        return "worse", reason
    return "improved" if trained == {"improved"} and not has_forgotten else "no_evidence", reason


def ahead_of_it(final: FinalResult) -> list[str]:
    """Return the earlier models that beat the model. Games seen in training count here too."""
    leads = final.get("vs_all", final["vs"])
    return [name for name in EARLIER_MODELS if name in leads and below_zero(leads[name])]


def unbeaten(final: FinalResult) -> list[str]:
    """Return the required baselines that the model is not shown to beat.

    In a game of several turns, the model's own luck decides which games are new. The model must
    therefore lead on all games as well as on the new ones.
    """
    tables = final["vs"], final.get("vs_all", final["vs"])
    return [name for name in final["required"] if not all(above_zero(t[name]) for t in tables)]


def ahead_where_valid(final: FinalResult) -> list[str]:
    leads = final["vs_both_valid"]
    return [name for name in final["required"] if name in leads and below_zero(leads[name])]


def ahead_in_accuracy(final: FinalResult) -> list[str]:
    """Return the baselines against which the model's accuracy on the dataset is not good enough.

    If the user gave a score, the accuracy must only not fall. Without a score, it must rise.
    """
    if not (leads := final["accuracy"]["vs"] if "accuracy" in final else {}):
        return []
    if "scored_by" in final:
        return [name for name in final["required"] if not above_zero(leads[name])]
    return [name for name in EARLIER_MODELS if name in leads and below_zero(leads[name])]


def has_too_few_games(final: FinalResult) -> bool:
    return final["units"] < fewest_units(miss_at(final["looks"]))


def _doubts(final: FinalResult) -> Iterator[str]:
    if names := unbeaten(final):
        yield f"It is not shown to beat {all_of(names, 'or')}."
    if has_too_few_games(final):
        yield (
            f"A verdict needs {fewest_units(miss_at(final['looks']))} different games that "
            f"training has not seen, but the final games include only {final['units']}."
        )
    if names := ahead_where_valid(final):
        yield f"Where both answers are valid, it loses to {all_of(names)}."
    if names := [name for name in ahead_in_accuracy(final) if name not in unbeaten(final)]:
        lead = show_interval(final["accuracy"]["vs"][names[0]])
        yield f"In accuracy on the dataset's answers, its lead over {names[0]} is {lead}."
    for name, faults in final["faults"].items():
        if rises := describe_faults(faults):
            yield f"Compared with {name}, {rises}."
            break


def _on_games(final: FinalResult) -> str:
    if "held_out" in final:
        return "On fresh samples for the same prompts that it trained on, scored with fresh seeds"
    if final["closed"]:
        return "In a closed game, whose situations training may have met"
    return "On the final games" if final["seen"] is None else "On games it never saw in training"
