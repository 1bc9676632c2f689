"""Take many runs of a policy forward, on a stored model or on functions."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.diagnose import first_pair, outcomes_of
from mdpkit.compiler.runner import Runner, run
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import SUM_TOLERANCE, payoff_name, signed
from mdpkit.policy.reading import policy_rows
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.threads import Blocks
from mdpkit.simulation import episodes
from mdpkit.simulation.acting import Acting
from mdpkit.simulation.episodes import Plan, Runs, Trace

_WINDOW = 2_000_000  # the most steps of one run between returns to Python
_FIRST_PASS, _PASS_SECONDS = 200_000, 0.2  # steps of all runs; and the time that later passes aim at
_WORK_PER_STEP = 20  # in transitions of a stored backup

Columns = dict[str, Array]


class Done(NamedTuple):
    runs: Runs
    worth: Floats
    """Of the terminal state that each run reached, if any."""
    columns: Columns
    last: tuple[Labels, Ints]


def advance_runs(
    model: Model | MDP, policy: Any, plan: Plan, spent: Ints, starts: list[Any] | None, traced: int, threads: int | None
) -> Done:
    """Each run begins with `spent` of its steps already used, and in its entry of `starts` or at the model's start."""
    if isinstance(model, MDP):
        return _stored(model, policy, plan, spent, starts, traced, threads)
    acting = Acting(model, policy)

    def job(runner: Runner) -> Done:
        return _functional(runner, policy, acting, plan, spent, starts, traced)

    return run(model, job, "simulate", threads, acting.functions)


def _stored(
    mdp: MDP, policy: Any, plan: Plan, spent: Ints, starts: list[Any] | None, traced: int, threads: int | None
) -> Done:
    if starts is None:
        assert mdp.start is not None
        possible = np.flatnonzero(mdp.start)
        first = possible[_draw_starts(plan, mdp.start[possible], len(spent))]
    else:
        first = mdp.state_labels.positions(label_array(starts))
    runs = _new_runs(first[:, None].copy(), spent)
    trace = Trace(np.empty((traced, 1), np.int64), np.empty((traced, 1), np.int64), np.empty(traced))
    payoffs = mdp.payoffs
    for begin, end, stage in _stages(policy, plan.steps):
        arguments = plan, runs, trace, policy_rows(mdp, stage), mdp.rows, payoffs
        _advance(episodes.stored_runs, begin, end, runs, _WORK_PER_STEP, threads, *arguments)
    made, columns = _steps_made(plan, runs, traced)
    columns |= mdp.state_labels.columns(trace.state[made, 0])
    columns |= mdp.action_labels.columns(mdp.action_code[trace.action[made, 0]])
    columns |= {payoff_name(mdp.sense): trace.payoff[made]}
    last = runs.state[:, 0]
    return Done(runs, signed(mdp.terminal_reward[last], mdp.sense), columns, (mdp.state_labels, last))


def _functional(
    runner: Runner, policy: Any, acting: Acting, plan: Plan, spent: Ints, starts: list[Any] | None, traced: int
) -> Done:
    model = runner.model
    runner.spend(
        (plan.steps - spent).sum() * (2 + len(outcomes_of(model, *pair)) if (pair := first_pair(model)) else 0)
    )
    if starts is None:
        possible, weights = model.starts()
        runs = _new_runs(runner.column_of("state", possible)[_draw_starts(plan, weights, len(spent))], spent)
    else:
        runs = _new_runs(runner.column_of("state", starts), spent)
    trace = Trace(runner.empty("state", traced), runner.empty("action", traced), np.empty(traced))
    bounded, tolerance = model.grid is not None, math.inf if model.normalize else SUM_TOLERANCE
    grid = runner.grid_index() if bounded else runner.growing_index(runs.state[:0], 0)

    def blame(run: int) -> None:
        acting.check(runner.label("state", runs.state, run))

    def advance(*arguments: Any) -> None:
        runner.call(episodes.model_runs, blame, runner.dynamics, *arguments, tolerance, bounded, grid)

    for begin, end, stage in _stages(policy, plan.steps):
        acting = acting if stage is policy else Acting(model, stage)
        work, arguments = max(_WORK_PER_STEP, getattr(stage, "work", 0)), acting.callable_by(runner)
        _advance(advance, begin, end, runs, work, runner.threads, plan, runs, trace, *arguments)
    made, columns = _steps_made(plan, runs, traced)
    for kind, column in (("state", trace.state), ("action", trace.action)) if traced else ():
        labels, positions = runner.encode(kind, column[made], exact=False)
        columns |= labels.columns(positions)
    labels, last = runner.encode("state", runs.state, exact=True)
    worth = np.zeros(len(labels))
    if any((ends := model.ends()).values()):
        worth[:] = [ends.get(state, 0.0) for state in labels.listed(np.arange(len(labels)))]
    return Done(runs, worth[last], columns | {payoff_name(model.sense): trace.payoff[made]}, (labels, last))


def _stages(policy: Any, steps: int) -> Iterator[tuple[int, int, Any]]:
    """(first step, end, policy) for each stretch in which the policy stays the same."""
    for begin, end, stage in policy.stages() if hasattr(policy, "stages") else [(0, steps, policy)]:
        if begin < steps:
            yield begin, min(end, steps), stage


def _draw_starts(plan: Plan, weights: Floats, n: int) -> Ints:
    episodes.draw_starts(plan, weights.cumsum(), drawn := np.empty(n, np.int64))
    return drawn


def _new_runs(states: Array, spent: Ints) -> Runs:
    n = len(states)
    return Runs(states, spent.copy(), np.zeros(n, bool), np.ones(n), np.zeros(n), np.zeros(n))


def _advance(
    loop: Callable[..., None], begin: int, end: int, runs: Runs, work: int, threads: int | None, *arguments: Any
) -> None:
    """In passes, each of which deals the runs that still go on to the threads afresh, and lets Ctrl-C in."""
    done, allowed = begin, float(_FIRST_PASS)
    while done < end and len(going := np.flatnonzero(~runs.ended)):
        window, began = min(math.ceil(allowed / len(going)), _WINDOW, end - done), time.perf_counter()
        done += window
        _blocks(len(runs.ended), going, window * work, threads).run(loop, done, *arguments)
        allowed = window * len(going) * min(_PASS_SECONDS / (time.perf_counter() - began + 1e-9), 10)


def _blocks(n: int, going: Ints, work_each: int, threads: int | None) -> Blocks:
    return Blocks(n, len(going) * work_each, threads, lambda work: going[work // work_each])


def _steps_made(plan: Plan, runs: Runs, traced: int) -> tuple[Ints, Columns]:
    """The entries of the trace that were written, and their runs and steps."""
    made = np.flatnonzero(np.arange(plan.steps) < runs.length[:, None]) if traced else np.empty(0, np.int64)
    run, step = np.divmod(made, plan.steps)
    return made, {"run": plan.first_run + run, "step": step}
