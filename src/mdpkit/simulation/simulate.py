"""`simulate`: run a policy many times."""

import math
import numbers
import warnings
from typing import Any

import numpy as np

from mdpkit.errors import ConvergenceWarning, ModelError, TooLargeError
from mdpkit.model.arguments import check_count, check_criterion, check_model, check_required, checked_seed
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, frame_of
from mdpkit.model.mdp import MDP
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.runtime.memory import available_memory
from mdpkit.runtime.team import team_of
from mdpkit.simulation.episodes import Plan
from mdpkit.simulation.running import advance_runs
from mdpkit.simulation.simulation import Simulation

_NEGLIGIBLE = 1e-6  # the discount at which runs stop by default
_LONG_RUN = 10_000  # steps
_BYTES_PER_RUN, _BYTES_PER_TRACED_STEP = 100, 200


def simulate(
    model: Model | MDP,
    policy: Any,
    steps: int | None = None,
    runs: int = 1000,
    seed: int | None = None,
    *,
    criterion: str | None = None,
    start: Any = None,
    warmup: int = 0,
    trajectories: bool = False,
    confidence: float = 0.95,
    threads: int | None = None,
    comm: Any = None,
) -> Simulation:
    """Run a policy from the model's start, or from `start`, until a terminal state or for `steps` steps.

    With `criterion="total"`, payoffs are not discounted. By default `steps` is the policy's horizon, if it has one;
    else where the discount has fallen to 1e-6; or 10,000 without discounting, under `criterion="average"`, or for a
    solution of that criterion. `warmup` steps are left out of the average per step. The same seed gives the same result
    on any number of threads, or of ranks in `comm`, and the same luck to any policy.
    """
    model = check_model(model, undiscounted=True)
    check_count("threads", threads)
    model = model.replace(discount=1.0) if criterion == "total" else model
    criterion = criterion or ("average" if getattr(policy, "criterion", None) == "average" else None)
    seed, horizon, capped = checked_seed(seed), getattr(policy, "horizon", None), steps is None
    steps = checked_steps(model, criterion, horizon if capped else steps, runs, warmup)
    if horizon and steps > horizon:
        raise ValueError(f"steps must be at most the policy's horizon, {horizon:,}; got {steps:,}.")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95; got {confidence!r}.")
    if runs * (_BYTES_PER_RUN + trajectories * steps * _BYTES_PER_TRACED_STEP) > available_memory():
        raise TooLargeError(f"{runs:,} runs of {steps:,} steps do not fit in memory. Record fewer.")
    model = model if start is None else model.replace(start=start)
    if model.start is None:
        raise ModelError("The model has no start. Give one with start=.")

    def share(seed: int, first: int, end: int) -> tuple[Any, ...]:
        key = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0] >> np.uint64(1))
        plan, traced = Plan(key, int(steps), int(warmup), model.discount, first), (end - first) * steps * trajectories
        spent = np.zeros(end - first, np.int64)
        done, worth, columns, last = advance_runs(model, policy, plan, spent, None, traced, threads)
        cut_short = ~done.ended
        if steps == horizon:
            worth, cut_short = np.where(cut_short, _terminal_values(policy, *last), worth), cut_short & False
        return done.discounted + done.weight * worth, done.total, done.length, cut_short, columns

    with team_of(comm) as team:
        seed, (first, end) = team.broadcast(seed), team.share(runs)
        *parts, traces = zip(
            *filter(None, team.allgather(team.together(lambda: first < end and share(seed, first, end)))), strict=True
        )
    returns, totals, lengths, cut_short = map(np.concatenate, parts)
    if capped and model.discount == 1 and cut_short.any() and criterion != "average":
        message = f"{cut_short.sum():,} runs had not ended after {steps:,} steps, so their totals are cut short."
        warnings.warn(f"{message} Raise steps= if they would end.", ConvergenceWarning, stacklevel=2)
    frame = (
        frame_of({name: np.concatenate([own[name] for own in traces]) for name in traces[0]}) if trajectories else None
    )
    return Simulation(returns, totals, lengths, cut_short, steps, warmup, seed, confidence, frame)


def checked_steps(model: Model | MDP, criterion: str | None, steps: int | None, runs: int, warmup: int) -> int:
    """The most steps of a run."""
    check_criterion(criterion)
    check_count("steps", steps)
    check_required("runs", runs)
    if not (isinstance(warmup, numbers.Integral) and warmup >= 0):
        raise ValueError(f"warmup must be a whole number from 0 up; got {warmup!r}.")
    steps = steps or warmup + _enough_steps(model.discount, criterion)
    if warmup >= steps:
        raise ValueError(f"warmup must be a whole number below steps, {steps:,}; got {warmup!r}.")
    return steps


def _enough_steps(discount: float, criterion: str | None) -> int:
    if discount == 1 or criterion in ("total", "average"):
        return _LONG_RUN
    return math.ceil(math.log(_NEGLIGIBLE, discount)) if discount else 1


def _terminal_values(policy: Any, labels: Labels, last: Ints) -> Floats:
    positions = policy.mdp.state_labels.positions(labels.take(last))
    return np.where(positions < 0, 0.0, policy.terminal_values[positions])
