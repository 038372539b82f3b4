"""Results as the terminal shows them."""

from collections import defaultdict
from collections.abc import Sequence

from playtune.evaluation.intervals import Interval
from playtune.evaluation.results import FinalResult, Result, unbeaten, verdict


def describe(result: Result) -> str:
    """Metrics with names such as `cooperates/start` form a table, and then so do the others."""
    headline = f"score {show_interval(result['score'])}, {result['valid_rate']:.0%} valid"
    if result["outgrown"]:
        headline += f", {result['outgrown']} ended for outgrowing the context"
    tables: dict[str, dict[str, float]] = defaultdict(dict)
    for name, value in result["metrics"].items():
        title, _, column = name.rpartition("/")
        tables[title][column] = value
    if tables.keys() <= {""}:
        lines = [
            ", ".join(f"{n} {value:.3f}" for n, value in own.items()) for own in tables.values()
        ]
    else:
        width = max(map(len, tables))
        lines = [line for title, own in tables.items() for line in _two_rows(title, width, own)]
    return "\n  ".join([headline, *lines])


def _two_rows(title: str, width: int, values: dict[str, float]) -> tuple[str, str]:
    names = (f"{name:>6}" for name in values)
    numbers = (f"{value:{max(len(name), 6)}.2f}" for name, value in values.items())
    return "  ".join([" " * width, *names]), "  ".join([f"{title:{width}}", *numbers])


def final_table(final: FinalResult) -> str:
    rows = [("against", "difference [95% interval]", "where both answers are valid")]
    for label, lead in ordered_rivals(final).items():
        valid = final["vs_both_valid"].get(label.removesuffix("*"))
        where = f"{show_interval(valid)}, {valid['n']} games" if valid else "no such game"
        rows.append((label, show_interval(lead), where))
    return "\n".join(
        [
            f"Final evaluation: {final['n']} held-out games, {final['units']} independent",
            f"  {describe(final)}",
            "",
            *aligned(rows),
            "  * must be above zero for the verdict 'improved'",
            *_closeness(final),
            "",
            f"Verdict: {in_words(final)}",
        ]
    )


def ordered_rivals(final: FinalResult) -> dict[str, Interval]:
    """With a star on those that the verdict needs."""
    names = sorted(final["vs"], key=lambda name: (name != "start", name != "base"))
    return {name + "*" * (name in final["required"]): final["vs"][name] for name in names}


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "   ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def _closeness(final: FinalResult) -> list[str]:
    if not (found := final.get("reverse_kl")):
        return []
    start, now = final["metrics"]["reverse_kl_start"], final["metrics"]["reverse_kl"]
    share = f", or {show_interval(found['share'], '.0%')} of it" if found["share"] else ""
    return [
        "",
        f"  Reverse KL to the teacher: {start:.3f} at the start, {now:.3f} now",
        f"  It fell by {show_interval(found['fall'])}{share}. The verdict goes by the score alone.",
    ]


def in_words(final: FinalResult) -> str:
    match verdict(final):
        case "improved":
            return f"improved. On games it never saw, it beats {_all_of(final['required'])}."
        case "worse":
            return "worse. On games it never saw, it plays worse than it did at the start."
        case "no_evidence":
            return f"no_evidence. It is not shown to beat {_all_of(unbeaten(final), 'or')}."


def _all_of(names: list[str], joint: str = "and") -> str:
    return f"{', '.join(names[:-1])} {joint} {names[-1]}" if names[1:] else names[0]


def show_interval(span: Interval, form: str = "+.3f") -> str:
    if span["lo"] is None:
        return f"{span['mean']:{form}} [no interval]"
    return f"{span['mean']:{form}} [{span['lo']:{form}}, {span['hi']:{form}}]"
