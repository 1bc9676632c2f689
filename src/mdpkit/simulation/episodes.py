"""The loops that simulate runs, for stored models and for models written as functions.

Random numbers are a hash of (seed, run, step). So results do not depend on the threads, and two policies simulated with
one seed meet the same random numbers.
"""

from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.primitives import conform, has_any, locate, offers, read, shared, write
from mdpkit.compiler.steps import draw_outcome, scrambled
from mdpkit.model.rows import Rows, pick
from mdpkit.runtime.jit import Array, Floats, Ints, kernel, signed_int, unsigned

START, ACTION, OUTCOME = range(3)
"""The uses of random numbers."""

_NO_WEIGHT = 1e-150  # a discount below this counts as 0, since subnormal numbers are slow

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Runs(NamedTuple):
    """Where each run stands, so that a loop can return to Python and go on later."""

    state: Array
    length: Ints
    ended: Array
    weight: Floats
    """The discount to the power of the length."""
    discounted: Floats
    total: Floats
    """Undiscounted, after the warm-up."""


class Trace(NamedTuple):
    """Step t of run r is entry r·steps + t. Empty unless trajectories are wanted."""

    state: Array
    action: Array
    payoff: Floats


class Setting(NamedTuple):
    seed: int
    steps: int
    warmup: int
    discount: float
    first_run: int = 0
    """Of this process, where ranks share the runs."""
    hands_over: bool = False
    """Whether another model takes over where the loop stops, and so is the one to say which states are terminal."""


@kernel
def draw_uniform(seed: int, run: int, step: int, use: int) -> float:
    stream = scrambled(np.uint64(seed) + np.uint64(run) * _GOLDEN)
    return float(np.int64(scrambled(stream + np.uint64(3 * step + use) * _GOLDEN) >> np.uint64(11))) * 2.0**-53


@shared
def _record(runs: Runs, trace: Trace, setting: Setting, run: int, state: Any, action: Any, payoff: float) -> None:
    step = runs.length[run]
    if len(trace.payoff):
        write(trace.state, run * setting.steps + step, state)
        write(trace.action, run * setting.steps + step, action)
        trace.payoff[run * setting.steps + step] = payoff
    runs.discounted[run] += runs.weight[run] * payoff
    runs.total[run] += payoff if step >= setting.warmup else 0.0
    weight = runs.weight[run] * setting.discount
    runs.weight[run] = weight if weight > _NO_WEIGHT else 0.0
    runs.length[run] = step + 1


@kernel
def draw_starts(setting: Setting, cumulative: Floats, out: Ints) -> None:
    for run in range(len(out)):
        out[run] = min(
            np.searchsorted(cumulative, draw_uniform(setting.seed, setting.first_run + run, 0, START), side="right"),
            len(cumulative) - 1,
        )


@kernel
def stored_runs(
    begin: int,
    end: int,
    until: int,
    setting: Setting,
    runs: Runs,
    trace: Trace,
    policy: Rows,
    rows: Rows,
    payoff: Floats,
) -> None:
    """States are positions, and the trace holds pairs for actions."""
    for run in range(begin, end):
        if runs.ended[run]:
            continue
        state = runs.state[run, 0]
        while policy.first[state] < policy.first[state + 1] and runs.length[run] < until:
            step, entry = runs.length[run], unsigned(policy.first[state])
            if policy.first[state + 1] - entry > 1:
                entry = pick(
                    policy.first,
                    policy.probability,
                    state,
                    draw_uniform(setting.seed, setting.first_run + run, step, ACTION),
                )
            pair = signed_int(policy.successor[entry])
            _record(runs, trace, setting, run, state, pair, payoff[pair])
            entry = pick(
                rows.first, rows.probability, pair, draw_uniform(setting.seed, setting.first_run + run, step, OUTCOME)
            )
            state = np.int64(rows.successor[entry])
        runs.state[run, 0] = state
        runs.ended[run] = not setting.hands_over and policy.first[state] == policy.first[state + 1]


def model_runs(
    at: Ints,
    dynamics: Dynamics,
    begin: int,
    end: int,
    until: int,
    setting: Setting,
    runs: Runs,
    trace: Trace,
    policy: Any,
    policy_args: tuple[Any, ...],
    bounded: bool,
    grid: Any,
) -> None:
    for run in range(begin, end):
        at[0] = run
        state = read(runs.state, run, dynamics.like)
        while not (runs.ended[run] or (setting.hands_over and runs.length[run] >= until)):
            step = runs.length[run]
            runs.ended[run] = not has_any(dynamics.actions(state, *dynamics.action_args))
            if runs.ended[run] or step >= until:
                break
            action = conform(
                policy(state, draw_uniform(setting.seed, setting.first_run + run, step, ACTION), *policy_args),
                dynamics.like_action,
            )
            if not offers(dynamics.actions(state, *dynamics.action_args), action):
                raise ValueError("an infeasible action")
            uniform = draw_uniform(setting.seed, setting.first_run + run, step, OUTCOME)
            after, reward = draw_outcome(dynamics, state, action, uniform)
            if bounded and locate(grid, after) < 0:
                raise ValueError("off the grid")
            _record(runs, trace, setting, run, state, action, dynamics.sign * reward)
            state = after
            write(runs.state, run, state)
