"""Finds the causes that show in the model's answers."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from statistics import fmean

from playtune.diagnosis.evidence import Evidence, move_of, moves_of, quoted
from playtune.evaluation.played import Record
from playtune.evaluation.results import Common
from playtune.evaluation.seen import digest
from playtune.games.types import MOST_TURNS
from playtune.utils.repetition import ends_in_a_loop, rough_tokens
from playtune.utils.secrets import without_secrets

_NEARLY_ALL = 0.9
_MANY = 0.2
_FEWEST_TURNS = 10
_STEPS_TO_SETTLE = 5  # With fewer steps, a constant answer is only the model's initial one.
_LISTED = 5
_QUOTED_CHARACTERS = 500
_REWORD_THE_POSITION = (
    "Describe the position so that each fact has a word of its own, and put the most important "
    "facts last. Then train for more steps."
)
_VARY_THE_ANSWERS = (
    "Check that the prompt contains the information needed for the best answer. If it does, and "
    "the answers in training still vary, train for more steps. If they no longer vary, warm-start "
    "on answers that depend on the prompt, or raise grpo.entropy_weight or grpo.kl_weight."
)


def commonest(evidence: Evidence) -> list[Common]:
    counts = Counter(move for game in evidence.games for move in moves_of(game))
    return [
        {"text": without_secrets(text[:_QUOTED_CHARACTERS]), "share": count / counts.total()}
        for text, count in counts.most_common(_LISTED)
    ]


def faulty_answers(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Group the games with an invalid or cut-off answer by cause, and report the main causes."""
    last = evidence.rl_stages[-1].stage if evidence.rl_stages else None
    # With mask_truncated=False, the recipe expects answers to be cut off.
    never_ends = getattr(last, "mask_truncated", None) is False
    by_cause: dict[tuple[str, str, str], list[Record]] = defaultdict(list)
    for game in evidence.games:
        cut = [turn for turn in game["turns"] if turn["truncated"]]
        if cut and not (never_ends and game["valid"]):
            by_cause[_why_cut_off(cut[0], evidence.cap)].append(game)
        elif not game["valid"]:
            by_cause[_why_invalid(game)].append(game)
    if sum(map(len, by_cause.values())) < _MANY * len(evidence.games):
        return
    groups = sorted(by_cause.items(), key=lambda item: -len(item[1]))[:3]
    for (cause, symptom, advice), games in (
        g for g in groups if 5 * len(g[1]) >= len(groups[0][1])
    ):
        turns = games[0]["turns"]
        shown = next((turn for turn in turns if turn["truncated"]), turns[-1] if turns else None)
        example = f", such as {quoted(shown['text'])}" if shown and shown["text"].strip() else ""
        if evidence.legal_mass is not None and not games[0].get("outgrown"):
            advice = (
                "Training chose among legal moves, and the model gives those moves "
                f"{evidence.legal_mass:.0%} of its probability. Train for more steps, and check "
                "that the prompt shows which moves are legal."
            )
        yield cause, f"In {len(games)} of {len(evidence.games)} games {symptom}{example}. {advice}"


def _why_cut_off(turn: Record, cap: int) -> tuple[str, str, str]:
    if ends_in_a_loop(rough_tokens(turn["text"])):
        return (
            "cut_off",
            "an answer repeats itself until it is cut off",
            "A higher cap will not help. Lengthen the warm start, or lower the learning rate.",
        )
    return (
        "cut_off",
        f"an answer is cut off at {cap} tokens",
        "Raise max_answer_tokens, or teach shorter answers in the warm start.",
    )


def _why_invalid(game: Record) -> tuple[str, str, str]:
    teach = "Teach valid answers with a longer warm start"
    if len(game["turns"]) >= MOST_TURNS:
        return "invalid", "the model stalls", "Give the game a limit on its turns."
    if game.get("outgrown"):
        return "invalid", "the match outgrew the context", "Raise context, or shorten the game."
    if not (moves := moves_of(game)) or not moves[-1]:
        return "invalid", "an answer is empty", f"{teach}, and check the chat template."
    # Mask the answer and any numbers in the game's reason, or each game would get its own cause.
    reason = re.sub(
        rf"(?<!\w){re.escape(moves[-1])}(?!\w)|\d+", "_", game["action"][:_QUOTED_CHARACTERS]
    )
    symptom = (
        f"an answer is invalid ({quoted(reason)})" if reason.strip("_") else "an answer is invalid"
    )
    return "invalid", symptom, f"{teach}, or check that the game accepts the warm start's format."


def one_answer(evidence: Evidence) -> Iterator[tuple[str, str]]:
    turns = [turn for game in evidence.games for turn in game["turns"]]
    prompts = len({digest(turn["messages"]) for turn in turns})
    steps = sum(len(trained.curves.get("grad_norm", ())) for trained in evidence.stages)
    if len(turns) < _FEWEST_TURNS or prompts < 2 or 0 < steps < _STEPS_TO_SETTLE:
        return
    [(move, count)] = Counter(map(move_of, turns)).most_common(1)
    behaviour = f"answers {quoted(move)}"
    if len(turns) == len(evidence.games) and count < _NEARLY_ALL * len(turns):
        actions = (game["action"] for game in evidence.games if game["valid"])
        [(move, count)] = Counter(filter(None, actions)).most_common(1) or [("", 0)]
        behaviour = f"makes the move that the game reads as {quoted(move)}"
    if count >= _NEARLY_ALL * len(turns):
        yield (
            "one_answer",
            f"The model {behaviour} on {count} of {len(turns)} turns, whatever it sees. "
            f"{advice_for_fixed_answers(evidence)}",
        )


def advice_for_fixed_answers(evidence: Evidence) -> str:
    return _VARY_THE_ANSWERS if evidence.legal_mass is None else _REWORD_THE_POSITION


def ignores_the_latest(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Find a model whose answers depend on its own earlier moves, and not on the observations."""
    by_history: dict[Hashable, list[tuple[str, str]]] = defaultdict(list)
    repeats = []
    for game in evidence.games:
        moves = moves_of(game)
        observations = [turn["messages"][-1]["content"] for turn in game["turns"]]
        for number in range(1, len(moves)):
            by_history[game["seat"], *moves[:number]].append((observations[number], moves[number]))
            if observations[number] != observations[number - 1]:
                repeats.append(moves[number] == moves[number - 1])
    varied = [
        pairs for pairs in by_history.values() if len({observation for observation, _ in pairs}) > 1
    ]
    alike = sum(max(Counter(move for _, move in pairs).values()) for pairs in varied)
    compared = sum(map(len, varied))
    advice = (
        "Put the important facts at the end of each observation, and warm-start on a teacher that "
        "reacts to them."
    )
    advice = advice if evidence.legal_mass is None else _REWORD_THE_POSITION
    if compared >= _FEWEST_TURNS and alike - len(varied) >= 0.95 * (compared - len(varied)):
        yield (
            "ignores_observation",
            "The model ignores the latest observation. After the same earlier moves, it gave the "
            f"same answer on {alike} of {compared} turns, although the observations differed. "
            f"{advice}",
        )
    elif len(repeats) >= _FEWEST_TURNS and fmean(repeats) >= _NEARLY_ALL:
        yield (
            "ignores_observation",
            "The model ignores the latest observation. It repeats its last answer on "
            f"{sum(repeats)} of {len(repeats)} turns where the observation had changed. {advice}",
        )


def unchanged(evidence: Evidence) -> Iterator[tuple[str, str]]:
    pairs = list(zip(evidence.games, evidence.start, strict=False))
    same = sum(moves_of(ours) == moves_of(theirs) for ours, theirs in pairs)
    if pairs and evidence.stages and same >= _NEARLY_ALL * len(pairs):
        yield (
            "unchanged",
            f"The model gives the same answers as the starting model in {same} of {len(pairs)} "
            "games. Training was too weak to change them, so raise the learning rate or the number "
            "of steps.",
        )
