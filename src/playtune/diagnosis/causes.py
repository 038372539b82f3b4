"""Puts the causes in order, with the one to mend first at the top."""

from playtune.diagnosis import answers, comparisons, training
from playtune.diagnosis.evidence import Evidence
from playtune.evaluation.results import FinalResult

_GO_ON = {"still_rising", "unchanged", "too_few_games"}
_ONE_WAY = {"one_answer", "fixed_preference", "ignores_observation"}
# Each cause explains the later ones that are listed for it, whose advice would mislead.
_EXPLAINS = {
    "met_in_training": {*_GO_ON, "memorised"},
    "hacked_reward": {*_GO_ON, "memorised", "wrong_answers"},
    **{
        fault: {*_ONE_WAY, "unchanged", "memorised", "never_solved"}
        for fault in ("cut_off", "invalid")
    },
    "rolled_back": {*_GO_ON, "memorised"},
    "lost_ground": {"too_few_games", "memorised", "sharpened"},
    "already_solved": {*_GO_ON, *_ONE_WAY, "memorised", "sharpened"},
    "never_solved": {*_GO_ON, "memorised"},
    **{cause: {*_GO_ON, *_ONE_WAY, "memorised"} for cause in _ONE_WAY},
    "memorised": _GO_ON,
    "sharpened": _GO_ON,
    "unchanged": _GO_ON,
}


def add_diagnosis(final: FinalResult, evidence: Evidence) -> None:
    """Add the commonest answers, and for a run that has not improved, the causes."""
    if "games" in final:
        found = [
            (cause, f"In {name}: {sentence}")
            for name, game in final["games"].items()
            if game["trained"] or game["verdict"] == "worse"
            for cause, sentence in zip(game["causes"], game["diagnosis"], strict=True)
        ]
    else:
        found = [] if final["verdict"] == "improved" else diagnose(evidence, final)
    final["commonest"] = answers.commonest(evidence)
    final["causes"], final["diagnosis"] = as_entries(found).values()


def as_entries(found: list[tuple[str, str]]) -> dict[str, list[str]]:
    """Return a diagnosis as summary.json holds it."""
    return {"causes": [cause for cause, _ in found], "diagnosis": [text for _, text in found]}


def diagnose(evidence: Evidence, final: FinalResult | None = None) -> list[tuple[str, str]]:
    """Return each cause's name and its sentences. A run that was stopped has no `final`."""
    found = [
        *(comparisons.met_in_training(final) if final else ()),
        *training.hacked_reward(evidence, final),
        *training.rolled_back(evidence),
        *answers.faulty_answers(evidence),
        *(comparisons.lost_ground(final) if final else ()),
        *training.solved_from_the_start(evidence),
        *training.never_solved(evidence, final),
        *answers.one_answer(evidence),
        *answers.ignores_the_latest(evidence),
    ]
    if final:
        found += [
            *comparisons.fixed_preference(final, answers.cure_for_one_way(evidence)),
            *comparisons.no_legal_move(final),
            *training.memorised(evidence, final),
            *comparisons.sharpened(final),
            *training.still_rising(evidence),
            *answers.unchanged(evidence),
            *training.barely_moved(evidence),
            *comparisons.too_few_games(final),
        ]
    kept: list[tuple[str, str]] = []
    for cause, sentence in found:
        if not any(cause in _EXPLAINS.get(earlier, ()) for earlier, _ in kept):
            kept.append((cause, sentence))
    return kept or (list(comparisons.no_better(final, bool(evidence.stages))) if final else [])
