"""Wraps a user's match in checks, so that the loop can trust each of its steps."""

import random
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from inspect import iscoroutinefunction
from typing import Any

from playtune.games.loop import Waiting, wait_of
from playtune.games.messages import ROLES, is_plain_message
from playtune.games.side_by_side import Wait, call_tool, finish, is_interruption
from playtune.games.types import MOST_CHOICES, Match, Messages, Outcome, Step
from playtune.games.user_code import UserCode
from playtune.utils.folders import folder_of
from playtune.utils.secrets import without_secrets
from playtune.utils.time_limit import TimedOut

MOST_STEPS = 10_000
_NO_LIMIT = 1e7  # seconds


@dataclass
class GuardedMatch(Waiting):
    match: Match
    code: UserCode
    seats: int
    steps: int = 0
    choices: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """The legal moves that the latest step listed, by seat."""
    awaited: Callable[[], Any] | None = None
    """A function that returns the result of an async `begin` or `step`, or raises its error."""

    def begin(self) -> Step:
        step = self._result_of({}, None)
        if not (checked := self._checked(step, None)).observations:
            raise self.code.fault(
                "ended a match before its first move. Make `match` return one that needs a move"
            )
        return checked

    def wait_for(self, moves: Mapping[int, str]) -> Wait | None:
        if not self._is_async(moves):
            return wait_of(self.match, moves) if moves else None
        timeout = self.code.timeout or _NO_LIMIT
        return (
            None
            if self.awaited
            else Wait(partial(self._await, self._method(moves), timeout), timeout)
        )

    def _is_async(self, moves: Mapping[int, str]) -> bool:
        return ("step" if moves else "begin") in _async_methods(type(self.match))

    def _method(self, moves: Mapping[int, str]) -> Callable[[], Any]:
        """Return the call that applies the moves. Without moves, it is the call to `begin`."""
        return partial(self.match.step, moves) if moves else self.match.begin

    async def _await(self, method: Callable[[], Any], timeout: float) -> None:
        outcome = Future[Any]()
        try:
            folder = folder_of(self.code.path)
            outcome.set_result(await call_tool(method, {}, timeout, folder.in_use))
        except BaseException as error:
            if is_interruption(error):
                raise
            late = TimedOut(f"no result in {timeout:g} s. If it needs longer, raise code_timeout")
            outcome.set_exception(late if isinstance(error, TimedOut) else error)
        self.awaited = outcome.result

    def _result_of(self, moves: Mapping[int, str], answer: str | None) -> Any:
        if self._is_async(moves) and (wait := self.wait_for(moves)):  # the caller has not waited
            finish([wait])
        call, self.awaited = self.awaited or self._method(moves), None
        with self.code.running(answer):
            return call()

    def step(self, moves: Mapping[int, str]) -> Step:
        answer = "\n".join(moves.values())
        step = self._result_of(moves, answer)
        self.steps += 1
        checked = self._checked(step, answer)
        if checked.observations and self.steps >= MOST_STEPS:
            raise self.code.fault(f"has not ended a match after {MOST_STEPS:,} steps", answer)
        return checked

    def abandon(self, seat: int) -> Step | None:
        with self.code.running():
            step = self.match.abandon(seat)
        if step is not None and (step := self._checked(step, "")).observations:
            raise self.code.fault("must end the match in `abandon`")
        return step

    def copy(self, rng: random.Random) -> Match | None:
        with self.code.running():
            match = self.match.copy(rng)
        if match is self.match or not isinstance(match, Match | None):
            raise self.code.fault(f"returned {match!r:.200} from `copy`, not another Match")
        return None if match is None else replace(self, match=match)

    def any_choice(self, seat: int, rng: random.Random) -> str:
        """Pick a random legal move, as the default `random` opponent of a game with `choices`."""
        if seat not in self.choices:
            raise self.code.fault(
                "lists `choices` in its first turn and not in a later one, so playtune cannot play "
                "it at random. Give it an opponent called `random`"
            )
        return rng.choice(self.choices[seat])

    def _checked(self, step: Any, answer: str | None) -> Step:
        (observations, outcomes), paid = self._observations_and_outcomes(step, answer), step.payoffs
        if not isinstance(paid, Mapping) or (
            paid and (answer is None or paid.keys() - range(self.seats))
        ):
            raise self.code.fault(f"paid {paid!r:.200}, not points by seat after a move", answer)
        payoffs = {seat: self.code.number(points, "paid", answer) for seat, points in paid.items()}
        self.choices = self._choices(step, answer)
        return Step(observations, outcomes, payoffs, self.choices)

    def _choices(self, step: Step, answer: str | None) -> dict[int, tuple[str, ...]]:
        """Check a step's legal moves, and return them without duplicates."""
        listed = {} if step.choices is None else step.choices
        if not isinstance(listed, Mapping) or listed.keys() - step.observations.keys():
            what = f"gave the choices {listed!r:.200}, not {{seat: [answers]}} for seats that move"
            raise self.code.fault(what, answer)
        for texts in listed.values():
            # A set's order differs between processes, so a resumed run would choose differently.
            is_list = isinstance(texts, list | tuple) and len(texts)
            if not is_list or not all(isinstance(text, str) for text in texts):
                what = f"gave the choices {texts!r:.200}, not a list of at least one text"
                raise self.code.fault(what, answer)
            if not all(map(str.strip, texts)):
                raise self.code.fault("listed an empty choice. Give that move a name", answer)
            if len(texts) > MOST_CHOICES:
                raise self.code.fault(
                    f"listed {len(texts):,} choices, and the limit is {MOST_CHOICES:,}. Split the "
                    "move into several turns, or list none",
                    answer,
                )
        return {seat: tuple(dict.fromkeys(texts)) for seat, texts in listed.items()}

    def _observations_and_outcomes(
        self, step: Any, answer: str | None
    ) -> tuple[dict[int, Messages], dict[int, Outcome]]:
        seats = set(range(self.seats))
        match step:
            case Step(observations=Mapping() as seen) if seen and seen.keys() <= seats:
                return {seat: checked_messages(seen[seat], self.code, answer) for seat in seen}, {}
            case Step(outcomes=Mapping() as ends) if not step.observations and ends.keys() == seats:
                return {}, {seat: self._outcome(ends[seat], answer) for seat in ends}
        raise self.code.fault(
            f"returned {step!r:.200}, not a Step with observations by seat, "
            f"or with an outcome for each of the seats {sorted(seats)}",
            answer,
        )

    def _outcome(self, outcome: Any, answer: str | None) -> Outcome:
        if not isinstance(outcome, Outcome):
            raise self.code.fault(f"ended with {outcome!r:.200}, not an Outcome", answer)
        score = self.code.number(outcome.score, "gave the score", answer)
        with self.code.running(answer):
            action = str(outcome.action)  # where the move was refused, it may quote an error
            return Outcome(
                score=score,
                valid=bool(outcome.valid),
                facts=deepcopy(dict(outcome.facts)) if outcome.facts else {},
                action=action if outcome.valid else without_secrets(action),
                unit=None if outcome.unit is None else str(outcome.unit),
                columns=dict(outcome.columns),
            )


@cache
def _async_methods(kind: type) -> set[str]:
    return {name for name in ("begin", "step") if iscoroutinefunction(getattr(kind, name))}


def checked_messages(value: Any, code: UserCode, answer: str | None) -> Messages:
    if not isinstance(value, list | tuple) or not value or not all(map(is_plain_message, value)):
        wanted = f'messages with a "role" ({", ".join(ROLES)}) and text as "content"'
        raise code.fault(f"gave {value!r:.200}, not a list of {wanted}", answer)
    return [dict(message) for message in value]
