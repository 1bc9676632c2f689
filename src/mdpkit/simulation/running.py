"""Take many runs of a policy forward, on a stored model or on functions."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.diagnose import actions_at, check_state, first_pair, outcomes_of
from mdpkit.compiler.runner import Runner, run
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import payoff_name, signed
from mdpkit.policy.base import Policy
from mdpkit.policy.reading import policy_rows
from mdpkit.policy.table import infeasible
from mdpkit.runtime.jit import Array, Floats, Ints
from mdpkit.runtime.threads import Blocks
from mdpkit.simulation import episodes
from mdpkit.simulation.episodes import Runs, Setting, Trace

# Only speed, and the wait for Ctrl-C, rest on these.
_WINDOW = 2_000_000  # the most steps of one run between returns to Python
_FIRST_PASS = 200_000  # steps of all runs together
_PASS_SECONDS = 0.2  # that later passes aim at
_MOST_GROWTH = 10  # of one pass over the last
_WORK_PER_STEP = 20  # in transitions of a stored backup

Columns = dict[str, Array]


class Batch(NamedTuple):
    """Some runs to be made."""

    setting: Setting
    spent: Ints
    """The steps that each run has already used."""
    starts: list[Any] | None = None
    """By default they are drawn from the model's start."""
    traced: bool = False
    marks: Sequence[int] = ()
    """Steps at which to note each run's total."""
    threads: int | None = None


class Done(NamedTuple):
    runs: Runs
    worth: Floats
    """Of the terminal state that each run reached, if any."""
    columns: Columns
    """Of the trajectories."""
    last: tuple[Labels, Ints]
    marked: Floats
    """A row of the runs' totals for each mark."""


def advance_runs(model: Model | MDP, policy: Policy, batch: Batch) -> Done:
    if isinstance(model, MDP):
        return _stored(model, policy, batch)
    functions = policy.at_time(0).user_functions()
    return run(model, lambda runner: _functional(runner, policy, batch), "simulate", batch.threads, functions)


def _stored(mdp: MDP, policy: Policy, batch: Batch) -> Done:
    if batch.starts is None:
        assert mdp.start is not None
        possible = np.flatnonzero(mdp.start)
        first = possible[_draw_starts(batch, mdp.start[possible])]
    else:
        first = mdp.state_labels.positions(label_array(batch.starts))
    runs, traced = _new_runs(first[:, None].copy(), batch.spent), _traced_steps(batch)
    runs.ended[:] = mdp.terminal[first]
    trace = Trace(np.empty((traced, 1), np.int64), np.empty((traced, 1), np.int64), np.empty(traced))

    def loop_of(stage: Policy) -> tuple[Callable[..., None], int]:
        arguments = batch.setting, runs, trace, policy_rows(mdp, stage), mdp.rows, mdp.payoffs
        return lambda begin, end, until: episodes.stored_runs(begin, end, until, *arguments), _WORK_PER_STEP

    marked = _advance(loop_of, policy, runs, batch, batch.threads)
    made, columns = _steps_made(batch, runs)
    columns |= mdp.state_labels.columns(trace.state[made, 0])
    columns |= mdp.action_labels.columns(mdp.action_code[trace.action[made, 0]])
    columns[payoff_name(mdp.sense)] = trace.payoff[made]
    last = runs.state[:, 0]
    return Done(runs, signed(mdp.terminal_reward[last], mdp.sense), columns, (mdp.state_labels, last), marked)


def _functional(runner: Runner, policy: Policy, batch: Batch) -> Done:
    model, traced = runner.model, _traced_steps(batch)
    if pair := first_pair(model):
        runner.spend((batch.setting.steps - batch.spent).sum() * (2 + len(outcomes_of(model, *pair))))
    if batch.starts is None:
        possible, weights = model.starts()
        runs = _new_runs(runner.column_of("state", possible)[_draw_starts(batch, weights)], batch.spent)
    else:
        runs = _new_runs(runner.column_of("state", batch.starts), batch.spent)
    trace = Trace(runner.empty("state", traced), runner.empty("action", traced), np.empty(traced))
    bounded = model.grid is not None
    grid = runner.grid_index() if bounded else runner.growing_index(runs.state[:0], 0)

    def loop_of(stage: Policy) -> tuple[Callable[..., None], int]:
        def blame(run: int) -> None:
            check_choice(model, stage, runner.label("state", runs.state, run))

        def loop(*block: int) -> None:
            runner.call(episodes.model_runs, blame, runner.dynamics, *block, *arguments)

        arguments = batch.setting, runs, trace, *stage.in_loop(runner), bounded, grid
        return loop, max(_WORK_PER_STEP, stage.work_per_decision())

    marked = _advance(loop_of, policy, runs, batch, runner.threads)
    made, columns = _steps_made(batch, runs)
    if batch.traced:
        for kind, column in (("state", trace.state), ("action", trace.action)):
            labels, positions = runner.encode(kind, column[made], exact=False)
            columns |= labels.columns(positions)
    columns[payoff_name(model.sense)] = trace.payoff[made]
    labels, last = runner.encode("state", runs.state, exact=True)
    worth, ends = np.zeros(len(labels)), model.ends()
    if any(ends.values()):
        worth[:] = [ends.get(state, 0.0) for state in labels.listed(np.arange(len(labels)))]
    if not batch.setting.steps:  # no loop has looked
        runs.ended[:] = [not actions_at(model, state) for state in labels.listed(last)]
    return Done(runs, worth[last], columns, (labels, last), marked)


def check_choice(model: Model, policy: Policy, state: Any) -> None:
    """Raise `ModelError` if the model or the policy is at fault in this state."""
    check_state(model, state, None if model.grid is None else model.grid_labels())
    if feasible := actions_at(model, state):
        for action in policy.possible_actions(state):
            if action not in feasible or any(p > 0 and math.isinf(x) for p, _, x in outcomes_of(model, state, action)):
                raise infeasible(state, action, feasible)


def _draw_starts(batch: Batch, weights: Floats) -> Ints:
    drawn = np.empty(len(batch.spent), np.int64)
    episodes.draw_starts(batch.setting, weights.cumsum(), drawn)
    return drawn


def _new_runs(states: Array, spent: Ints) -> Runs:
    n = len(states)
    return Runs(states, spent.copy(), np.zeros(n, bool), np.ones(n), np.zeros(n), np.zeros(n))


def _traced_steps(batch: Batch) -> int:
    return len(batch.spent) * batch.setting.steps if batch.traced else 0


def _advance(
    loop_of: Callable[[Policy], tuple[Callable[..., None], int]],
    policy: Policy,
    runs: Runs,
    batch: Batch,
    threads: int | None,
) -> Floats:
    """Run each of the policy's stretches by its own loop, which comes with its work per step. Returns `Done.marked`."""
    marked = np.zeros((len(batch.marks), len(runs.total)))
    for first, end in policy.stretches(batch.setting.steps):
        loop, work = loop_of(policy.at_time(first))
        pauses = sorted({first, end, *(mark for mark in batch.marks if first < mark < end)})
        for begin, pause in itertools.pairwise(pauses):
            for blocks, until in _passes(runs, begin, pause, work, threads):
                blocks.run(loop, until)
            marked[np.equal(batch.marks, pause)] = runs.total
    return marked


def _passes(runs: Runs, begin: int, end: int, work: int, threads: int | None) -> Iterator[tuple[Blocks, int]]:
    """Each pass deals the runs that still go on to the threads afresh, and lets Ctrl-C in."""
    done, allowed = begin, float(_FIRST_PASS)
    while done < end and len(going := np.flatnonzero(~runs.ended)):
        window = min(math.ceil(allowed / len(going)), _WINDOW, end - done)
        done += window
        began = time.perf_counter()
        yield _blocks(len(runs.ended), going, window * work, threads), done
        allowed = window * len(going) * min(_PASS_SECONDS / (time.perf_counter() - began + 1e-9), _MOST_GROWTH)


def _blocks(n: int, going: Ints, work_each: int, threads: int | None) -> Blocks:
    return Blocks(n, len(going) * work_each, threads, lambda work: going[work // work_each])


def _steps_made(batch: Batch, runs: Runs) -> tuple[Ints, Columns]:
    """The entries of the trace that were written, and their runs and steps."""
    steps = batch.setting.steps
    made = np.flatnonzero(np.arange(steps) < runs.length[:, None]) if batch.traced else np.empty(0, np.int64)
    run, step = np.divmod(made, max(steps, 1))
    return made, {"run": batch.setting.first_run + run, "step": step}
