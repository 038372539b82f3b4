"""Collects the causes of a run's failure to improve, with the one to fix first at the top."""

from playtune.diagnosis import answers, comparisons, training
from playtune.diagnosis.evidence import Evidence
from playtune.evaluation.results import FinalResult

_GO_ON = {"still_rising", "unchanged", "too_few_games"}
_ONE_WAY = {"one_answer", "fixed_preference", "ignores_observation"}
# Each key explains the causes listed for it. Those are then left out, since their advice would
# mislead.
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
    """Add the commonest answers to `final`, and the causes if the run has not improved."""
    if "games" in final:
        entries = [
            (cause, f"In {name}: {sentence}")
            for name, game in final["games"].items()
            if game["trained"] or game["verdict"] == "worse"
            for cause, sentence in zip(game["causes"], game["diagnosis"], strict=True)
        ]
    else:
        entries = [] if final["verdict"] == "improved" else diagnose(evidence, final)
    final["commonest"] = answers.commonest(evidence)
    final["causes"], final["diagnosis"] = as_entries(entries).values()


def as_entries(entries: list[tuple[str, str]]) -> dict[str, list[str]]:
    """Convert a diagnosis to the form that summary.json stores."""
    return {"causes": [cause for cause, _ in entries], "diagnosis": [text for _, text in entries]}


def diagnose(evidence: Evidence, final: FinalResult | None = None) -> list[tuple[str, str]]:
    """Return each cause's name and explanation. For a run that was stopped, `final` is None."""
    candidates = [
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
        candidates += [
            *comparisons.fixed_preference(final, answers.advice_for_fixed_answers(evidence)),
            *comparisons.no_legal_move(final),
            *training.memorised(evidence, final),
            *comparisons.sharpened(final),
            *training.still_rising(evidence),
            *answers.unchanged(evidence),
            *training.barely_moved(evidence),
            *comparisons.too_few_games(final),
        ]
    kept: list[tuple[str, str]] = []
    for cause, sentence in candidates:
        if not any(cause in _EXPLAINS.get(earlier, ()) for earlier, _ in kept):
            kept.append((cause, sentence))
    return kept or (list(comparisons.no_better(final, bool(evidence.stages))) if final else [])
