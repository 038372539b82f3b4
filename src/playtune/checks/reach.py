"""Reports the gain that the final games can detect, and stops a run that can get no verdict."""

from playtune.checks.findings import Findings
from playtune.evaluation.intervals import POWER, fewest_units
from playtune.evaluation.outlook import MOST_GAMES, deal, smallest_gain
from playtune.games.guarded import GuardedGame
from playtune.games.traits import traits_of
from playtune.plan import Plan
from playtune.utils.seeds import derive_seed

_TRAINING_MATCHES = 512
_DECLARE = "declare `closed = True` in its class: then all games count."


def check_reach(plan: Plan, findings: Findings, has_begun: bool) -> None:
    """Check that the final games are enough for a verdict.

    A run that has already begun gets only a warning, since its final games are fixed.
    """
    count = plan.settings.games_in("final")
    for name, game in plan.game.members.items():
        if name not in plan.trained_games:
            continue
        of_game, dealt = (
            f" of {name}" if name else "",
            deal(game, "final", range(min(count, MOST_GAMES))),
        )
        met = set() if game.closed or game.dataset else _met(plan, name)
        distinct = len({match.unit for match in dealt})
        units = len({match.unit for match in dealt if match.game not in met})
        units = count if game.closed or units == MOST_GAMES else units
        if units >= fewest_units():
            findings.say(f"  ok  {count:,} final games{of_game}, {_reach(units)}")
            if not game.closed and _is_small(game, plan):
                findings.warn(
                    "verdict",
                    f"Random play soon meets all of the prompts{of_game}, so training will too. A "
                    "final game counts only if it has a prompt that training has not seen. If the "
                    f"game has no other prompts, {_DECLARE}",
                )
            continue
        if count < fewest_units():
            cause, advice = f"final_games is {count}", "Raise it, or set final_evaluation=false."
        elif game.dataset or units == distinct:
            cause = f"the final games{of_game} include only {distinct}"
            advice = (
                "Rows that share a passage, or differ only in case and punctuation, count as one "
                "game. A tenth of the games are held out as final games. Give the dataset at least "
                "60 different games, or pass test_data. If rows that share a passage or "
                "differ in punctuation really are different tasks, set group_rows=false."
                + " If these prompts are the whole task, set game.hold_out=draws."
                * bool(game.dataset)
                if game.dataset or game.files()
                else "Make the final split generate more different games. If the game has no "
                f"others, {_DECLARE}"
            )
        else:
            cause = f"training sees {distinct - units} of the {distinct} final games{of_game}"
            advice = (
                "Make the final split generate games that differ from the training games. If the "
                f"game has no others, {_DECLARE}"
            )
        (findings.warn if has_begun else findings.report)(
            "verdict",
            f"No verdict is possible: it needs {fewest_units()} different games that training has "
            f"not seen, but {cause}. {advice}",
        )


def _is_small(game: GuardedGame, plan: Plan) -> bool:
    """Return whether random play soon sees all of the game's prompts.

    This is tested only if the game's legal moves are known, since only then is random play fast.
    """
    is_drawn = any(getattr(stage, "legal_moves", "") == "drawn" for stage in plan.settings.stages)
    traits = traits_of(game) if is_drawn or game.lists_its_first_moves else None
    return traits is not None and traits.is_small


def _met(plan: Plan, name: str | None) -> set[object]:
    """Return a sample of the games that the stages will train on."""
    met: set[object] = set()
    for planned in plan.stages:
        stage, game = planned.stage, planned.game.members.get(name)
        matches = stage.steps * getattr(stage, "groups", stage.answers_per_step)
        if game and matches and not planned.source:
            seeds = [derive_seed("outlook", n) for n in range(min(matches, _TRAINING_MATCHES))]
            met |= {match.game for match in deal(game, "train", seeds)}
    return met


def _reach(units: int) -> str:
    if (gain := smallest_gain(min(units, 100_000))) is None:
        return f"{units} independent: a gain can be detected only if it shows in nearly every game"
    return (
        f"up to {units:,} independent: a true gain of {gain:.1%} of the score's range would be "
        f"detected {POWER:.0%} of the time"
    )
