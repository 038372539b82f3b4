"""Finds the causes that show in the training curves and the training games."""

from collections.abc import Iterator, Sequence
from statistics import StatisticsError, correlation, fmean, pstdev

from playtune.diagnosis.evidence import Evidence, Trained, moves_of, quoted
from playtune.evaluation.controls import BEST_CONSTANT
from playtune.evaluation.intervals import above_zero
from playtune.evaluation.played import Record
from playtune.evaluation.results import FinalResult
from playtune.evaluation.stages import what_to_check
from playtune.evaluation.trends import from_to, trend

_SCORE = "rollout/score/mean"
_CLEAR, _LIKELY = 3.0, 2.0  # These are t statistics.
_FEWEST_STEPS, _FEWEST_UNITS = 5, 20
_NEARLY_ALL = 0.9
_LEARNED_BY_HEART = 0.05  # An SFT loss below this suggests memorisation.
_BARELY = 0.01  # This is a KL in nats per answer.


def hacked_reward(evidence: Evidence, final: FinalResult | None) -> Iterator[tuple[str, str]]:
    """Find a reward that rose in training, but that rewards something other than the score."""
    uses_accuracy = _uses_accuracy(final)

    def merit(game: Record) -> float:
        return float(bool(game["extras"]["right"])) if uses_accuracy else float(game["score"])

    for trained in reversed(evidence.rl_stages):
        is_last = trained is evidence.rl_stages[-1]
        finals = [*evidence.start, *evidence.games] if final and is_last else []
        if _has_gained(trained, final, uses_accuracy):
            continue
        for name, curve in trained.curves.items():
            reward = name.removeprefix("rewards/").removesuffix("/mean")
            games = finals if uses_accuracy else [*trained.games, *finals]
            paid = [(g["rewards"][reward], merit(g), g) for g in games if _is_paid(g, reward)]
            if name != f"rewards/{reward}/mean" or not paid or not _rose(curve):
                continue
            earned, merits, _ = zip(*paid, strict=True)
            is_format = _tracks(earned, [game["valid"] for *_, game in paid])
            if _tracks(earned, merits) or (is_format and _rose(trained.curves[_SCORE])):
                continue
            most, least, game = max(paid, key=lambda entry: (entry[0], -entry[1]))
            if least >= max(merits) > min(merits):
                continue
            measure = "the share of right answers" if uses_accuracy else "the score"
            outcome = "is wrong" if uses_accuracy else f"scores {least:+.3f}"
            yield (
                "hacked_reward",
                f"The reward {reward} rose {from_to(curve, 10)} in {trained.stage.name}, but "
                f"{measure} did not follow. The answer {quoted(' | '.join(moves_of(game)))} earns "
                f"{most:+.3f} from this reward, yet it {outcome}. Fix {reward} so that such an "
                "answer earns less than a good one, or remove the reward.",
            )


def _is_paid(game: Record, reward: str) -> bool:
    return game.get("rewards", {}).get(reward) is not None


def _has_gained(trained: Trained, final: FinalResult | None, uses_accuracy: bool) -> bool:
    """Return whether a stage raised the score by more than a constant answer would."""
    if not final:
        return _rose(trained.curves.get(_SCORE, []))
    leads = final["accuracy"]["vs"] if uses_accuracy else final["vs"]
    return all(above_zero(leads[name]) for name in ("start", BEST_CONSTANT) if name in leads)


def _rose(curve: Sequence[float]) -> bool:
    """Return whether a curve rose steadily, or jumped early and then stayed high."""
    if len(curve) < _FEWEST_STEPS:
        return False
    late = curve[-max(len(curve) // 3, 3) :]
    return trend(curve, _FEWEST_STEPS) > _CLEAR or fmean(late) - curve[0] > 4 * pstdev(late) + 1e-9


def _tracks(earned: Sequence[float], scores: Sequence[float]) -> bool:
    try:
        return correlation(earned, scores) > _NEARLY_ALL
    except StatisticsError:
        return False


def rolled_back(evidence: Evidence) -> Iterator[tuple[str, str]]:
    for trained in evidence.stages[-1:]:
        if trained.stage.name in evidence.rolled_back:
            yield (
                "rolled_back",
                f"The last stage, {trained.stage.name}, made the model worse and was rolled back, "
                f"so the final model has earlier weights. {what_to_check(trained.stage)}",
            )


def never_solved(evidence: Evidence, final: FinalResult | None) -> Iterator[tuple[str, str]]:
    games = [
        *evidence.games,
        *evidence.start,
        *(game for trained in evidence.stages for game in trained.games),
    ]
    scores = {game["score"] for game in games if game["valid"]}
    means = [mean for trained in evidence.stages for mean in trained.curves.get(_SCORE, ())]
    best, highest = evidence.best_score, max(scores, default=0.0)
    is_flat = len(scores) == 1 or (best is not None and len(scores) == 2)
    is_short = highest <= 0 if best is None else highest < best
    if is_flat and is_short and max(means, default=highest) <= highest + 1e-9:
        yield (
            "never_solved",
            "The task was never solved, in training or afterwards: no game scored more than "
            f"{highest:+.3f}. RL can only reinforce what the model already does sometimes. "
            "Warm-start on solutions, begin with easier cases, or give partial credit.",
        )
    elif _uses_accuracy(final) and not any(
        game["extras"]["right"] for game in (*evidence.games, *evidence.start)
    ):
        yield (
            "never_solved",
            "No final answer matches the dataset's answer, before training or after it. If the "
            "answers are wrong, warm-start on solutions. If they are right but in a form that the "
            "grader cannot read, give the dataset a `score` of your own.",
        )


def _uses_accuracy(final: FinalResult | None) -> bool:
    """Return whether the score is only the training reward, and the dataset has answers."""
    return bool(final and "scored_by" in final and "accuracy" in final)


def solved_from_the_start(evidence: Evidence) -> Iterator[tuple[str, str]]:
    scores = [game["score"] for game in (*evidence.start, *evidence.games)]
    best = evidence.best_score
    if best is None and scores and min(scores) >= 0 and max(scores) == 1:
        best = 1.0
    solved = sum(best is not None and game["score"] >= best for game in evidence.start)
    if evidence.start and solved >= _NEARLY_ALL * len(evidence.start):
        yield (
            "already_solved",
            "The task was solved from the start: the starting model has the best score in "
            f"{solved} of {len(evidence.start)} games, so there is little to gain. Use the "
            "starting model, or train on harder cases.",
        )


def memorised(evidence: Evidence, final: FinalResult) -> Iterator[tuple[str, str]]:
    """Find a model that does well in training, and no better than a constant on new games."""
    constant = final["vs"].get(BEST_CONSTANT)
    if not evidence.stages or evidence.seats > 1 or not constant or final["units"] < _FEWEST_UNITS:
        return
    if above_zero(final["vs_both_valid"].get(BEST_CONSTANT, constant)):
        return
    # The lead is over half of its margin of error, so the model may well have skill.
    if 2 * constant["mean"] > constant["mean"] - (constant["lo"] or 0):
        return
    last, score = evidence.stages[-1], final["score"]["mean"]
    advice = "It has memorised its training games. Train it on more games, and more varied ones."
    if (curve := last.curves.get(_SCORE)) and not last.stage.game:
        trained = fmean(curve[-max(len(curve) // 5, 1) :])
        scores = [game["score"] for game in (*evidence.games, *last.games)]
        if trained - max(score, score - constant["mean"]) > (max(scores) - min(scores)) / 4:
            yield (
                "memorised",
                f"The model scores {trained:+.3f} in training, and {score:+.3f} on the final "
                f"games. {advice}",
            )
    elif not curve and (losses := last.curves.get("train/loss")):
        answers = {tuple(moves_of(game)) for game in evidence.games if game["valid"]}
        if (loss := fmean(losses[-5:])) < _LEARNED_BY_HEART and len(answers) > 1:
            yield (
                "memorised",
                f"The warm start's loss fell to {loss:.3f}, yet the final games show no skill. "
                "Either the teacher has no skill, or the model has memorised the traces. Give it "
                "more traces, and more varied ones.",
            )


def barely_moved(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Find training whose KL stayed near zero. Even so small a change can alter greedy answers."""
    curves = [trained.curves for trained in evidence.stages if trained.stage.kind != "sft"]
    if not curves or not all("train/kl" in by_name for by_name in curves):
        return
    nats = max(
        max(by_name["train/kl"]) * fmean(by_name["rollout/length/mean"]) for by_name in curves
    )
    if nats < _BARELY:
        yield (
            "unchanged",
            f"Training barely moved the model: its KL to the reference stayed under {_BARELY} nats "
            "per answer. Raise the learning rate or the number of steps.",
        )


def still_rising(evidence: Evidence) -> Iterator[tuple[str, str]]:
    # With several seats, the training score also depends on the opponent, so use validation.
    if not evidence.rl_stages or evidence.seats > 1:
        curve = evidence.stages[-1].curves.get("validation/score", []) if evidence.stages else []
    else:
        curve = evidence.rl_stages[-1].curves.get(_SCORE, [])
    if all(game["score"] == evidence.best_score for game in evidence.games):
        return
    late = curve[len(curve) // 2 :]
    has_levelled = len(late) >= 10 and trend(late) < 1
    is_rising = trend(curve, _FEWEST_STEPS) > _CLEAR and not has_levelled
    if is_rising or trend(late) > _LIKELY + 0.5:
        yield (
            "still_rising",
            f"The score was still rising when training ended: it went {from_to(curve, 5)}. Train "
            f"longer, with --resume --out RUN --steps {2 * evidence.stages[-1].stage.steps}.",
        )
