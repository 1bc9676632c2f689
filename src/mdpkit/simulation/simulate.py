"""`simulate`: run a policy many times."""

import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from mdpkit.compiler.states import states_of
from mdpkit.compiler.times import times_of
from mdpkit.criteria.average import Average
from mdpkit.criteria.criterion import Criterion
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.problem import CriterionName
from mdpkit.criteria.season import posed
from mdpkit.criteria.total import Total
from mdpkit.errors import ConvergenceWarning, ModelError
from mdpkit.model.arguments import check_count, check_required, checked_seed
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, frame_of
from mdpkit.model.matching import ByState, LabelledValues, by_state
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import Sense, Start, signed
from mdpkit.model.timeline import Models, Timeline
from mdpkit.policy.base import Policy
from mdpkit.policy.reading import PolicyLike, read_policy
from mdpkit.results.times import inherited_from
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.memory import require_room
from mdpkit.runtime.team import Communicator, team_of
from mdpkit.simulation.episodes import Setting
from mdpkit.simulation.running import Batch, Columns, Done, advance_runs
from mdpkit.simulation.simulation import Simulation, stretch_ends
from mdpkit.simulation.timed import counted_in_steps, in_users_time
from mdpkit.simulation.times import advance_by_time

# Only the check for memory rests on these.
_BYTES_PER_RUN = 130
_BYTES_PER_TRACED_STEP = 200


class _Share(NamedTuple):
    """One rank's runs."""

    returns: Floats
    totals: Floats
    lengths: Ints
    cut_short: Array
    marked: Floats
    columns: Columns


def simulate(
    model: Models,
    policy: PolicyLike,
    steps: int | None = None,
    runs: int = 1000,
    seed: int | None = None,
    *,
    criterion: CriterionName | None = None,
    horizon: int | None = None,
    terminal_values: ByState | None = None,
    repeat: bool | None = None,
    start: Start | None = None,
    duration: float | None = None,
    warmup: float = 0,
    trajectories: bool = False,
    confidence: float = 0.95,
    threads: int | None = None,
    comm: "Communicator | None" = None,
) -> Simulation:
    """Independent runs of a policy, each until a terminal state or a limit of steps, with confidence intervals.

    Args:
        model: A stored model, or a `Model`, which may have infinitely many states; or a list with one for each time.
        policy: In any form that `evaluate` takes.
        steps: The most steps of a run. By default it is the horizon; or where the discount has fallen to 1e-6; or else
            10,000. The default comes after the warm-up.
        runs: How many.
        seed: The same seed gives the same result on any number of threads or ranks, and the same random numbers to any
            policy. Without one, a new one is drawn, and kept in the result.
        criterion: As for `solve`. This and the next three are by default those of a result given as the policy.
        horizon: As for `solve`.
        terminal_values: As for `solve`.
        repeat: As for `solve`.
        start: In place of the model's.
        duration: In place of `steps`, the length of a run of a model in continuous time.
        warmup: The first steps of each run, which are left out of the average. In continuous time, it is a time.
        trajectories: Whether to keep every step.
        confidence: Of the intervals.
        threads: How many to use; by default, all cores.
        comm: An mpi4py communicator, whose ranks share out the runs.

    Example:
        >>> model = mk.load("examples/machine.csv", discount=0.9, start="New")
        >>> best = mk.solve(model)
        >>> low, high = mk.simulate(model, best, runs=200, seed=1).mean_interval
        >>> low < best.start_value < high
        True
    """
    given, chosen = posed(model, repeat, criterion, horizon, terminal_values, *inherited_from(policy))
    started = given if start is None else given.replace(start=start)
    clock = None if isinstance(started, Timeline) else started.clock
    steps, warmup = counted_in_steps(clock, steps, duration, warmup)
    length = checked_steps(chosen, started.discount, steps, runs, warmup)
    if isinstance(given, Timeline) and given.repeat and steps is None:
        length = warmup + _whole_seasons(length - warmup, len(given), chosen)
    check_count("threads", threads)
    seed = checked_seed(seed)
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95; got {confidence!r}.")
    size = runs * (_BYTES_PER_RUN + (length * _BYTES_PER_TRACED_STEP if trajectories else 0))
    require_room(size, f"Keeping {runs:,} runs of {length:,} steps", "Record fewer.")
    acting = policy if isinstance(given, Timeline) else read_policy(policy, given)
    final = _final_values(chosen, given) if isinstance(chosen, Horizon) and length == chosen.horizon else None
    given = started
    if given.start is None:
        raise ModelError("The model has no start. Give one with start=.")
    # The average stands for the long run, unless the user has asked about so many steps.
    for_long_run = isinstance(chosen, Average) or (steps is None and chosen.horizon is None)
    marks = stretch_ends(length, warmup) if for_long_run else []

    def share(seed: int, first: int, end: int) -> _Share:
        key = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0] >> np.uint64(1))
        setting = Setting(key, length, int(warmup), given.discount if chosen.discounts else 1.0, first)
        batch = Batch(setting, np.zeros(end - first, np.int64), None, trajectories, marks, threads)
        if isinstance(given, Timeline):
            done = advance_by_time(given, acting, batch, discounts=chosen.discounts)
        else:
            done = advance_runs(given, cast(Policy, acting), batch)
        worth, cut_short = done.worth, ~done.runs.ended
        if final is not None:
            worth, cut_short = _worth_at_horizon(final, done, given.sense), np.zeros(end - first, bool)
        returns = done.runs.discounted + done.runs.weight * worth
        return _Share(returns, done.runs.total, done.runs.length, cut_short, done.marked.T, done.columns)

    with team_of(comm) as team:
        seed = team.broadcast(seed)
        first, end = team.share(runs)
        own = team.together(lambda: share(seed, first, end) if first < end else None)
        *parts, traces = zip(*filter(None, team.allgather(own)), strict=True)
    returns, totals, lengths, cut_short, marked = map(np.concatenate, parts)
    if isinstance(chosen, Total) and steps is None and cut_short.any():
        message = f"{cut_short.sum():,} runs had not ended after {length:,} steps, so their totals are cut short."
        warnings.warn(f"{message} Raise steps= if they would end.", ConvergenceWarning, stacklevel=2)
    if isinstance(chosen, Horizon):
        chosen = Horizon(chosen.horizon)  # its terminal values may be code, which could not be pickled
    frame = None
    if trajectories:
        frame = frame_of({name: np.concatenate([trace[name] for trace in traces]) for name in traces[0]})
    made = Simulation(returns, totals, lengths, cut_short, length, warmup, seed, confidence, frame, chosen, marked)
    return in_users_time(made, clock, given.sense) if clock else made


def checked_steps(criterion: Criterion, discount: float, steps: int | None, runs: int, warmup: int) -> int:
    """The most steps of a run."""
    check_count("steps", steps)
    check_required("runs", runs)
    if not (isinstance(warmup, numbers.Integral) and warmup >= 0):
        raise ValueError(f"warmup must be a whole number from 0 up; got {warmup!r}.")
    if steps is None:
        steps = criterion.run_length(discount) + (warmup if criterion.horizon is None else 0)
    if criterion.horizon is not None and steps > criterion.horizon:
        raise ValueError(f"steps must be at most the horizon, {criterion.horizon:,}; got {steps:,}.")
    if warmup >= max(steps, 1):
        raise ValueError(f"warmup must be a whole number below steps, {steps:,}; got {warmup!r}.")
    return int(steps)


def _whole_seasons(steps: int, times: int, criterion: Criterion) -> int:
    """A discount is that of a whole season. Each quarter of a run has whole seasons, so that their averages compare."""
    seasons = steps if criterion.discounts else steps / times
    return 4 * math.ceil(seasons / 4) * times


def _final_values(criterion: Horizon, model: Model | MDP | Timeline) -> Horizon:
    """With terminal values that can be asked about any few of the states."""
    given: Any = criterion.terminal_values
    if not (isinstance(given, Mapping) or np.ndim(given)):
        return criterion
    model = times_of(model)[-1].closed if isinstance(model, Timeline) else model
    states = model.state_labels if isinstance(model, MDP) else states_of(model)
    return Horizon(criterion.horizon, LabelledValues(states, by_state(given, states, "terminal_values"), model.sense))


def _worth_at_horizon(criterion: Horizon, done: Done, sense: Sense) -> Floats:
    labels, last = done.last
    going, worth = ~done.runs.ended, done.worth.copy()
    distinct, which = np.unique(last[going], return_inverse=True)
    if len(distinct):
        rewards = criterion.final_rewards(Labels("state", labels.flat(distinct)), sense)
        worth[going] = signed(rewards, sense)[which]
    return worth
