"""Says what gain the final games can show, and stops a run that could get no verdict."""

from playtune.checks.findings import Findings
from playtune.evaluation.intervals import POWER, fewest_units
from playtune.evaluation.outlook import MOST_GAMES, deal, smallest_gain
from playtune.games.guarded import GuardedGame
from playtune.games.traits import traits_of
from playtune.plan import Plan

_TRAINING_MATCHES = 512
_DECLARE = "declare `closed = True` in its class: then all games count."


def check_reach(plan: Plan, findings: Findings, has_begun: bool) -> None:
    """A run that has begun is only told, since its final games are fixed."""
    count = plan.settings.games_in("final")
    for name, game in plan.game.members.items():
        if name not in plan.trained_games:
            continue
        of, dealt = f" of {name}" if name else "", deal(game, "final", min(count, MOST_GAMES))
        met = set() if game.closed or game.dataset else _met(plan, name)
        distinct = len({own.unit for own in dealt})
        units = len({own.unit for own in dealt if own.game not in met})
        units = count if game.closed or units == MOST_GAMES else units
        if units >= fewest_units():
            findings.say(f"  ok  {count:,} final games{of}, {_reach(units)}")
            if not game.closed and _is_small(game, plan):
                findings.warn(
                    "verdict",
                    f"Random play soon meets all of the prompts{of}. Training will too, and a "
                    "final game with no new prompt does not count. If the game has no others, "
                    f"{_DECLARE}",
                )
            continue
        if count < fewest_units():
            cause, cure = f"final_games is {count}", "Raise it, or set final_evaluation=false."
        elif game.dataset or units == distinct:
            cause = f"the final games{of} hold {distinct}"
            cure = (
                "Rows that share a passage, or differ only in case and punctuation, are one game, "
                "and a tenth of the games are final. Give the dataset at least 60 different games, "
                "or test_data. If those rows do differ, set group_rows=false."
                if game.dataset or game.files()
                else f"Deal more different final games. If the game has no others, {_DECLARE}"
            )
        else:
            cause = f"training meets {distinct - units} of the {distinct} final games{of}"
            cure = f"Deal other games for the final split. If the game has no others, {_DECLARE}"
        (findings.warn if has_begun else findings.report)(
            "verdict",
            f"No verdict is possible: it takes {fewest_units()} different games that training has "
            f"not met, and {cause}. {cure}",
        )


def _is_small(game: GuardedGame, plan: Plan) -> bool:
    """Only a game whose moves are known is quick to play at random."""
    is_drawn = any(getattr(each, "legal_moves", "") == "drawn" for each in plan.settings.stages)
    traits = traits_of(game) if is_drawn or game.lists_its_first_moves else None
    return traits is not None and traits.is_small


def _met(plan: Plan, name: str | None) -> set[object]:
    """Return a sample of the games that the stages will train on."""
    met: set[object] = set()
    for planned in plan.stages:
        stage, game = planned.stage, planned.game.members.get(name)
        matches = stage.steps * getattr(stage, "groups", stage.answers_per_step)
        if game and matches and not planned.source:
            met |= {own.game for own in deal(game, "train", min(matches, _TRAINING_MATCHES))}
    return met


def _reach(units: int) -> str:
    if (gain := smallest_gain(min(units, 100_000))) is None:
        return f"{units} independent, can show only a gain in nearly every game"
    return (
        f"up to {units:,} independent: a true gain of {gain:.1%} of the score's range would "
        f"be shown {POWER:.0%} of the time"
    )
