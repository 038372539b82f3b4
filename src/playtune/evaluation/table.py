"""Formats evaluation results for the terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from playtune.evaluation.controls import BEST_OF_START
from playtune.evaluation.intervals import Interval, miss_at
from playtune.evaluation.results import EARLIER_MODELS, Faults, FinalResult, Result, clear_faults
from playtune.games.types import EXPERT

_FAULTS = {"cut_off": "cut off", "invalid": "invalid"}


def describe(result: Result) -> str:
    """Format a result's score and its metrics.

    Metrics with names such as `cooperates/start` are shown as a table. If there are any, the other
    metrics are shown as a table too.
    """
    headline = f"score {show_interval(result['score'])}, {show_share(result['valid_rate'])} valid"
    if "cut_off" in result:
        headline += f", {show_share(result['cut_off'])} cut off"
    if result["outgrown"]:
        headline += f", {result['outgrown']} ended for growing too long"
    tables: dict[str, dict[str, float]] = defaultdict(dict)
    for name, value in result["metrics"].items():
        title, _, column = name.rpartition("/")
        tables[title][column] = value
    if tables.keys() <= {""}:
        lines = [
            ", ".join(f"{n} {value:.3f}" for n, value in values.items())
            for values in tables.values()
        ]
    else:
        width = max(map(len, tables))
        lines = [
            line for title, values in tables.items() for line in _two_rows(title, width, values)
        ]
    return "\n  ".join([headline, *lines])


def _two_rows(title: str, width: int, values: dict[str, float]) -> tuple[str, str]:
    names = (f"{name:>6}" for name in values)
    numbers = (f"{value:{max(len(name), 6)}.2f}" for name, value in values.items())
    return "  ".join([" " * width, *names]), "  ".join([f"{title:{width}}", *numbers])


def final_table(final: FinalResult) -> str:
    if games := final.get("games"):
        tables = (
            f"== {game_title(name, game)}\n{final_table(game)}" for name, game in games.items()
        )
        return "\n\n".join([*tables, f"== All games\nVerdict: {in_words(final)}"])
    rows = [
        ("against", f"difference [{show_level(final)} interval]", "where both answers are valid")
    ]
    for label, lead in ordered_baselines(final).items():
        valid = final["vs_both_valid"].get(label.removesuffix("*"))
        where = f"{show_interval(valid)}, {valid['n']} games" if valid else _no_valid_game(final)
        rows.append((label, show_interval(lead), where))
    return "\n".join(
        [
            f"Final evaluation: {describe_games(final)}",
            f"  {describe(final)}",
            "",
            *aligned(rows),
            "  * must be above zero for the verdict 'improved'",
            *(f"  {line}" for line in final_remarks(final)),
            *_accuracy(final),
            *_closeness(final),
            "",
            f"Verdict: {in_words(final)}",
        ]
    )


def final_remarks(final: FinalResult) -> Iterator[str]:
    """Yield remarks on the expert's score, and on how much of a closed game training saw."""
    if EXPERT in final["vs"] and EXPERT not in final["required"]:
        lead = final.get("vs_all", final["vs"])[EXPERT]["mean"]
        yield f"The ceiling is {EXPERT}, which scores {final['score']['mean'] - lead:+.3f}."
    if BEST_OF_START in final["vs"] and "held_out" in final:
        yield f"{BEST_OF_START} repeats the best of the starting model's {final['n']} answers."
    if count := final.get("prompts_met"):
        yield f"The game is closed, and training met {count:,} of its positions."


def _no_valid_game(final: FinalResult) -> str:
    return "no such game" + ": a cut-off answer does not count" * (final.get("cut_off") == 1)


def describe_export(result: Any) -> str:
    """Describe the export's own result on the final games."""
    return (
        f"The export itself, on the same {result['n']} games: {describe(result)}\n"
        f"  against the judged model {show_interval(result['vs_judged'])}"
    )


def game_title(name: str, final: FinalResult) -> str:
    return name if final["trained"] else f"{name} (not trained on)"


def describe_games(final: FinalResult) -> str:
    if "held_out" in final:
        return f"{final['n']} fresh draws on the training prompts"
    if seen := final.get("seen"):
        met = f"{show_share(seen)} met in training"
        if (counted := final.get("counted", final["n"])) < final["n"]:
            return f"{final['n']} games, {met}; {counted} count, {final['units']} independent"
        return f"{final['n']} games, {final['units']} independent, {met}"
    return f"{final['n']} held-out games, {final['units']} independent"


def ordered_baselines(final: FinalResult) -> dict[str, Interval]:
    """Return the leads with the earlier models first, and star those that the verdict requires."""
    names = sorted(final["vs"], key=lambda name: [name != earlier for earlier in EARLIER_MODELS])
    return {name + "*" * (name in final["required"]): final["vs"][name] for name in names}


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "   ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def _closeness(final: FinalResult) -> list[str]:
    if not (closeness := final.get("reverse_kl")):
        return []
    start, now = final["metrics"]["reverse_kl_start"], final["metrics"]["reverse_kl"]
    share = f", or {show_interval(closeness['share'], '.0%')} of it" if closeness["share"] else ""
    return [
        "",
        f"  Reverse KL to the teacher: {start:.3f} at the start, {now:.3f} now",
        f"  It fell by {show_interval(closeness['fall'])}{share}. The verdict uses only the score.",
    ]


def _accuracy(final: FinalResult) -> list[str]:
    if not (accuracy := final.get("accuracy")):
        return []
    lead = show_interval(accuracy["vs"]["start"])
    return [
        "",
        f"  By the dataset's answers, {accuracy['right']:.1%} are right: {lead} against start.",
    ]


def in_words(final: FinalResult) -> str:
    return f"{final['verdict']}. {final['reason']}"


def show_level(final: FinalResult) -> str:
    """Format the confidence level of the differences, which rises for a run's later verdicts."""
    return f"{100 * (1 - miss_at(final.get('looks', 1))):.4g}%"


def describe_diagnosis(sentences: Sequence[str]) -> str:
    return "\n".join(["Diagnosis:", *(f"  - {sentence}" for sentence in sentences)])


def describe_faults(faults: Faults) -> str:
    return " and ".join(
        f"the share of games with an answer that is {_FAULTS[name]} rose by "
        f"{100 * rise['mean']:.0f} points"
        for name, rise in clear_faults(faults).items()
    )


def all_of(names: Sequence[str], joint: str = "and") -> str:
    return f"{', '.join(names[:-1])} {joint} {names[-1]}" if names[1:] else names[0]


def show_interval(span: Interval, form: str = "+.3f") -> str:
    if span["lo"] is None:
        return f"{span['mean']:{form}} [no interval]"
    return f"{span['mean']:{form}} [{span['lo']:{form}}, {span['hi']:{form}}]"


def show_share(share: float) -> str:
    """Format a share as a percentage, without rounding it to 0% or to 100%."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"
