"""`continuous`: a model given by rates, or by durations, as a `Model` that moves in steps."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

from numpy.typing import ArrayLike

from mdpkit.compiler.diagnose import is_number
from mdpkit.compiler.outcomes import Dynamics, ignore, walk
from mdpkit.compiler.primitives import state_at
from mdpkit.compiler.runner import Runner, run
from mdpkit.compiler.states import check_grid_fits, states_of
from mdpkit.compiler.tabulate import Size
from mdpkit.errors import ModelError, TooLargeError, blaming
from mdpkit.model.clock import INSTANT, NO_DISCOUNT, Clock, checked_interest
from mdpkit.model.functions import Model, fields_of, needs_more_arguments
from mdpkit.model.terms import SUM_TOLERANCE, Sense, Start, Terminal
from mdpkit.runtime.jit import Ints
from mdpkit.runtime.memory import available_memory

Events = Callable[..., Iterable[tuple[Any, Any, Any]]]
ByPair = Callable[..., Any]

_IDLE_RATE = 1e-300  # of an event that changes nothing, so that a pair without events has an outcome
_ROUNDING = 1e-12  # by which rates may sum to more than `max_rate`, relatively

_BAD_DURATION = "the duration is {}. " + INSTANT
_BAD_SUM = "the probabilities sum to {:.10g}, not 1. Correct them or, if they are rates, leave out duration=."
_BAD_RATE = (
    "the rate of going to {!r} is {}. Give a finite number from 0 up. For a move that takes no time, give the events "
    "of the state that it leads to."
)
_TOO_FAST = "the rates sum to {:.10g}, above the bound of {:.10g}. Give a higher max_rate=."


def continuous(
    actions: Callable[..., Iterable[Any]],
    events: Events,
    running: ByPair | float | None = None,
    interest: float = 0.0,
    *,
    duration: ByPair | float | None = None,
    max_rate: float | None = None,
    sense: Sense = "max",
    start: Start | None = None,
    params: object = None,
    grid: int | range | ArrayLike | Sequence[int | range | ArrayLike] | None = None,
    clip: bool = False,
    fields: Sequence[str] | None = None,
    terminal: Terminal | None = None,
) -> Model:
    """A model in continuous time, given by the rates of its events or by the durations of its actions.

    Values, averages, bounds and simulations are exactly those of the process in continuous time, in your unit of time.
    Without interest, `solve` gives the long-run `gain` per unit of time; or the total, if `terminal` is given.

    Args:
        actions: `actions(state)` gives the feasible actions. One is in force until the next event.
        events: `events(state, action)` yields (rate, next state, lump payoff) for each event that can happen.
        running: `running(state, action)` is a payoff per unit of time. It may be a number.
        interest: A payoff at time t is worth exp(-interest·t) now.
        duration: For a semi-Markov model, `duration(state, action)` is the time until the next decision: its mean or,
            with interest, its fixed length. `events` then yields probabilities, and its payoffs are due at once.
        max_rate: A bound on every pair's total rate, or on 1/duration. By default the states are listed to find it, so
            give it if they are too many.
        sense, start, params, grid, clip, fields, terminal: As for `Model`.

    Example:
        >>> def events(working, crews):
        ...     yield (0.1, 0, -50.0) if working else (0.5 * crews, 1, 0.0)
        >>> def profit(working, crews):
        ...     return 20 * working - crews**2
        >>> best = mk.solve(mk.continuous(lambda working: range(5), events, profit, start=1))
        >>> best.action(0), round(best.gain, 4)
        (4, 13.5238)
    """
    terms = {"sense": sense, "start": start, "params": params, "grid": grid, "clip": clip, "fields": fields}
    if not callable(events):
        raise ModelError(f"events must be a function of the state and the action; got {events!r}.")
    given = Model(actions, events, discount=1, terminal=terminal, **terms)  # type: ignore[arg-type]
    return Process(given, running, interest, duration, max_rate).in_steps()


@dataclasses.dataclass(frozen=True)
class Process:
    """The arguments of `continuous`."""

    given: Model
    """Its `transitions` are the events."""
    running: ByPair | float | None
    interest: float
    duration: ByPair | float | None
    max_rate: float | None

    def in_steps(self, rate: float | None = None, averaged: bool | None = None) -> "ContinuousModel":
        """`rate` is the clock's, if it is known."""
        given, interest = self.given, checked_interest(self.interest)
        if not (self.max_rate is None or (isinstance(self.max_rate, numbers.Real) and 0 < self.max_rate < math.inf)):
            raise ModelError(f"max_rate must be a number above 0; got {self.max_rate!r}.")
        events, running = given.transitions, _by_pair("running", self.running or 0.0)
        if self.duration is not None:
            events, running = _as_rates(events, running, _by_pair("duration", self.duration), interest)
        jumps = dataclasses.replace(given, transitions=self._checked(_jumps(events, running)), normalize=True)
        rate = self.max_rate or rate or _highest_rate(jumps)
        averaged = not (interest or given.ends()) if averaged is None else averaged
        clock = Clock(float(rate), interest, averaged, self.duration is not None)
        transitions = self._checked(_uniformised(events, running, clock))
        stepwise: dict[str, Any] = {"transitions": transitions, "discount": clock.discount}
        return ContinuousModel(**given.settings() | stepwise, process=self, ticking=clock)

    def _checked(self, transitions: Events) -> Events:
        """If it fails, `step_outcomes` asks which of the user's functions is at fault."""
        transitions.check_pair = self._check_pair  # type: ignore[attr-defined]
        return transitions

    def _check_pair(self, state: Any, action: Any, *extra: Any) -> None:
        place = f"State {state!r}, action {action!r}"
        for name, given in (("running", self.running), ("duration", self.duration)):
            with blaming(f"{place}, in {name}()"):
                figure = 0.0 if given is None else _by_pair(name, given)(state, action, *extra)
            if not is_number(figure):
                raise ModelError(f"{place}: {name}() gave {figure!r}. Return a number.")
        with blaming(f"{place}, in events()"):
            events = self.given.transitions(state, action, *extra)
            listed = list(events) if isinstance(events, Iterable) else [events]
        for event in listed:
            if not (isinstance(event, tuple | list) and len(event) == 3 and all(map(is_number, event[::2]))):
                form = f"({'rate' if self.duration is None else 'probability'}, next state, lump payoff)"
                raise ModelError(f"{place}: events() gave {event!r}. Yield {form} for each event.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ContinuousModel(Model):
    """What `continuous` returns."""

    _public: ClassVar[tuple[str, ...]] = ("clock",)

    process: Process
    ticking: Clock

    @property
    def clock(self) -> Clock:
        return self.ticking

    def replace(self, **changes: Any) -> Model:
        """A copy with other arguments of `continuous`, or other fields of `params`, as `changes` gives them."""
        if changes.pop("discount", self.discount) != self.discount:
            raise ModelError(NO_DISCOUNT)
        if barred := sorted(changes.keys() & {"transitions", "then", "normalize"}):
            raise ModelError(f"{barred[0]}= does not apply to a model in continuous time. Change its events.")
        if not changes:
            return self
        process, in_params = self.process, fields_of(self.params) or []
        own = {name: changes[name] for name in ("running", "interest", "duration", "max_rate") if name in changes}
        rest = {name: value for name, value in changes.items() if name not in own or name in in_params}
        if "events" in rest and "events" not in in_params:
            rest["transitions"] = rest.pop("events")
        harmless = {"interest"} if process.duration is None else set()  # for the clock's rate
        harmless |= set() if self.grid is None else {"start"}
        rate = self.clock.rate if changes.keys() <= harmless - set(in_params) else None
        averaged = None if changes.keys() & {"interest", "terminal"} else self.clock.averaged
        return dataclasses.replace(process, given=process.given.replace(**rest), **own).in_steps(rate, averaged)

    def stepwise(self) -> Model:
        return Model(**self.settings())

    def without_interest(self, *, averaged: bool) -> Model:
        rate = self.clock.rate if self.clock.keeps_shares else None
        return dataclasses.replace(self.process, interest=0.0).in_steps(rate, averaged)


def _by_pair(name: str, given: Any) -> ByPair:
    """As a function that takes the params, whether or not the user's does."""

    def constant(state: Any, action: Any, *extra: Any) -> Any:
        return given

    def without_params(state: Any, action: Any, *extra: Any) -> Any:
        return given(state, action)

    if callable(given):
        return without_params if needs_more_arguments(given, 3) else given
    if not isinstance(given, numbers.Real):
        raise ModelError(f"{name} must be a function of the state and the action, or a number; got {given!r}.")
    return constant


def _as_rates(outcomes: Events, running: ByPair, duration: ByPair, interest: float) -> tuple[Events, ByPair]:
    """The events and running payoffs with the same optimality equation as a semi-Markov model."""

    def span(state: Any, action: Any, *extra: Any) -> float:
        """The duration, discounted."""
        time = float(duration(state, action, *extra))
        if not 0 < time < math.inf:
            raise _fault(state, action, _BAD_DURATION, time)
        return -math.expm1(-interest * time) / interest if interest else time

    def events(state: Any, action: Any, *extra: Any) -> Iterator[tuple[float, Any, float]]:
        rate = math.exp(-interest * duration(state, action, *extra)) / span(state, action, *extra)
        total = 0.0
        for probability, _, _ in outcomes(state, action, *extra):
            total += probability
        for probability, following, _ in outcomes(state, action, *extra):
            yield rate * probability / total, following, 0.0

    def spread_out(state: Any, action: Any, *extra: Any) -> float:
        total = paid = 0.0
        for probability, _, lump in outcomes(state, action, *extra):
            total += probability
            paid += probability * lump if probability > 0 else 0.0
        if not abs(total - 1) < SUM_TOLERANCE:
            raise _fault(state, action, _BAD_SUM, total)
        return float(running(state, action, *extra)) + paid / (total * span(state, action, *extra))

    return events, spread_out


def _fault(state: Any, action: Any, problem: str, *figures: Any) -> ModelError:
    """Worded here, since a function that formats text does not compile."""
    return ModelError(f"State {state!r}, action {action!r}: {problem.format(*figures)}")


def _check_rate(state: Any, action: Any, following: Any, rate: float) -> None:
    if not -_ROUNDING <= rate < math.inf:
        raise _fault(state, action, _BAD_RATE, following, rate)


def _jumps(events: Events, running: ByPair) -> Events:
    """The events, as outcomes whose probabilities sum to the total rate."""

    def jumps(state: Any, action: Any, *extra: Any) -> Iterator[tuple[float, Any, float]]:
        flow = float(running(state, action, *extra))
        yield _IDLE_RATE, state, flow
        for rate, following, lump in events(state, action, *extra):
            _check_rate(state, action, following, rate)
            yield max(float(rate), 0.0), following, flow + lump

    return jumps


def _uniformised(events: Events, running: ByPair, clock: Clock) -> Events:
    ticks, weight = clock.rate, clock.weight

    def transitions(state: Any, action: Any, *extra: Any) -> Iterator[tuple[float, Any, float]]:
        flow = weight * float(running(state, action, *extra))
        total = 0.0
        for rate, following, lump in events(state, action, *extra):
            _check_rate(state, action, following, rate)
            total += rate
            yield max(rate / ticks, 0.0), following, flow + weight * ticks * lump
        if total > ticks * (1 + _ROUNDING):
            raise _fault(state, action, _TOO_FAST, total, ticks)
        yield max((ticks - total) / ticks, 0.0), state, flow

    return transitions


def _highest_rate(jumps: Model) -> float:
    try:
        check_grid_fits(jumps, available_memory())
        states = states_of(jumps)
    except TooLargeError:
        raise TooLargeError(
            "The states are too many to search for the highest total rate. Give a bound on it in max_rate=, or "
            "truncate the model."
        ) from None

    def job(runner: Runner) -> float:
        runner.spend(Size.of(jumps, states).outcomes)
        return runner.call(_most_mass, runner.blame_state(states), runner.steps[0], runner.index(states), len(states))

    highest = run(jumps, job, "highest rate")
    return highest if highest > _IDLE_RATE else 1.0


def _most_mass(at: Ints, dynamics: Dynamics, index: Any, count: int) -> float:
    most = 0.0
    for i in range(count):
        at[0] = i
        state = state_at(index, i, dynamics.like)
        for action in dynamics.actions(state, *dynamics.action_args):
            most = max(most, walk(dynamics, state, action, ignore, 0, 0).mass)
    return most
