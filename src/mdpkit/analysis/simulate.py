"""`simulate`: run a policy many times."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpkit.analysis import episodes
from mdpkit.analysis.acting import Acting
from mdpkit.analysis.episodes import Plan, Runs, Trace
from mdpkit.analysis.simulation import Simulation
from mdpkit.model.errors import ModelError, TooLargeError
from mdpkit.model.functions.diagnose import first_pair, outcomes_of
from mdpkit.model.functions.model import Model
from mdpkit.model.functions.runner import Runner, run
from mdpkit.model.labels import frame_of
from mdpkit.model.mdp import MDP
from mdpkit.model.policies import policy_rows
from mdpkit.model.settings import check_count, check_model, check_setting
from mdpkit.model.terms import SUM_SLACK, payoff_name, signed
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.memory import available_memory
from mdpkit.runtime.threads import Blocks

_NEGLIGIBLE = 1e-6  # the discount at which runs stop by default
_WINDOW = 2_000_000  # steps of one run between returns to Python
_WORK_PER_STEP = 20  # in transitions of a stored backup
_BYTES_PER_RUN, _BYTES_PER_TRACED_STEP = 100, 200

Columns = dict[str, Array]


def simulate(
    model: Model | MDP,
    policy: Any,
    steps: int | None = None,
    runs: int = 1000,
    seed: int | None = None,
    *,
    start: Any = None,
    warmup: int = 0,
    trajectories: bool = False,
    confidence: float = 0.95,
    threads: int | None = None,
) -> Simulation:
    """Run a policy from the model's start, or from `start`, until a terminal state or for `steps` steps.

    By default `steps` is where the discount has fallen to 1e-6. `warmup` steps are left out of the average per step.
    The same seed gives the same result on any number of threads, and the same luck to any policy.
    """
    check_model(model)
    for name, count in (("steps", steps), ("runs", runs), ("threads", threads)):
        check_count(name, count)
    check_setting("seed", seed, numbers.Integral, 0, "a whole number from 0 up")
    if steps is None:
        steps = warmup + (math.ceil(math.log(_NEGLIGIBLE, model.discount)) if model.discount else 1)
    if not (isinstance(warmup, numbers.Integral) and 0 <= warmup < steps):
        raise ValueError(f"warmup must be a whole number below steps, {steps:,}; got {warmup!r}.")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95; got {confidence!r}.")
    if runs * (_BYTES_PER_RUN + trajectories * steps * _BYTES_PER_TRACED_STEP) > available_memory():
        raise TooLargeError(f"{runs:,} runs of {steps:,} steps do not fit in memory. Record fewer.")
    model = model if start is None else model.replace(start=start)
    if model.start is None:
        raise ModelError("The model has no start. Give one with start=.")

    seed = int(np.random.default_rng().integers(2**32) if seed is None else seed)
    key = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0] >> np.uint64(1))
    plan, traced = Plan(key, int(steps), int(warmup), model.discount), runs * steps * trajectories
    if isinstance(model, MDP):
        done, worth, columns = _simulate_stored(model, policy, plan, runs, traced, threads)
    else:
        acting = Acting(model, policy)
        done, worth, columns = run(
            model,
            lambda runner: _simulate_model(runner, acting, plan, runs, traced),
            "simulate",
            threads,
            acting.functions,
        )
    returns, frame = done.discounted + done.weight * worth, frame_of(columns) if trajectories else None
    return Simulation(returns, done.total, done.length, ~done.ended, steps, warmup, seed, confidence, frame)


def _simulate_stored(
    mdp: MDP, policy: Any, plan: Plan, n: int, traced: int, threads: int | None
) -> tuple[Runs, Floats, Columns]:
    assert mdp.start is not None
    possible = np.flatnonzero(mdp.start)
    runs = _new_runs(possible[_starts(plan, mdp.start[possible], n), None])
    trace = Trace(np.empty((traced, 1), np.int64), np.empty((traced, 1), np.int64), np.empty(traced))
    arguments = plan, runs, trace, policy_rows(mdp, policy), mdp.rows, mdp.payoffs
    _advance(episodes.stored_runs, plan, runs, threads, *arguments)
    made, columns = _steps_made(plan, runs, traced)
    columns |= mdp.state_labels.columns(trace.state[made, 0])
    columns |= mdp.action_labels.columns(mdp.action_code[trace.action[made, 0]])
    worth = signed(mdp.terminal_gain[runs.state[:, 0]], mdp.sense)
    return runs, worth, columns | {payoff_name(mdp.sense): trace.payoff[made]}


def _simulate_model(runner: Runner, acting: Acting, plan: Plan, n: int, traced: int) -> tuple[Runs, Floats, Columns]:
    model = runner.model
    runner.spend(n * plan.steps * (2 + len(outcomes_of(model, *pair)) if (pair := first_pair(model)) else 0))
    starts, weights = model.starts()
    runs = _new_runs(runner.column_of("state", starts)[_starts(plan, weights, n)])
    trace = Trace(runner.empty("state", traced), runner.empty("action", traced), np.empty(traced))
    arguments = plan, runs, trace, *acting.callable_by(runner), math.inf if model.normalize else SUM_SLACK

    def advance(*window: int) -> None:
        runner.call(
            episodes.model_runs,
            lambda i: acting.check(runner.label("state", runs.state, i)),
            runner.rules,
            *window,
            *arguments,
        )

    _advance(advance, plan, runs, runner.threads)
    made, columns = _steps_made(plan, runs, traced)
    for kind, column in (("state", trace.state), ("action", trace.action)) if traced else ():
        labels, positions = runner.encode(kind, column[made], exact=False)
        columns |= labels.columns(positions)
    worth = np.zeros(n)
    if any((ends := model.ends()).values()):
        last, positions = runner.encode("state", runs.state, exact=True)
        worth = np.array([ends.get(state, 0.0) for state in last.listed(np.arange(len(last)))], float)[positions]
    return runs, worth, columns | {payoff_name(model.sense): trace.payoff[made]}


def _starts(plan: Plan, weights: Floats, n: int) -> Ints:
    episodes.draw_starts(plan.seed, weights.cumsum(), drawn := np.empty(n, np.int64))
    return drawn


def _new_runs(states: Array) -> Runs:
    n = len(states)
    return Runs(states, np.zeros(n, np.int64), np.zeros(n, bool), np.ones(n), np.zeros(n), np.zeros(n))


def _advance(loop: Callable[..., None], plan: Plan, runs: Runs, threads: int | None, *arguments: Any) -> None:
    n = len(runs.length)
    for done in range(0, plan.steps, _WINDOW):
        until = min(done + _WINDOW, plan.steps)
        Blocks(n, n * (until - done) * _WORK_PER_STEP, threads).run(loop, until, *arguments)
        if runs.ended.all():
            break


def _steps_made(plan: Plan, runs: Runs, traced: int) -> tuple[Ints, Columns]:
    """The entries of the trace that were written, and their runs and steps."""
    made = np.flatnonzero(np.arange(plan.steps) < runs.length[:, None]) if traced else np.empty(0, np.int64)
    return made, dict(zip(("run", "step"), np.divmod(made, plan.steps), strict=True))
