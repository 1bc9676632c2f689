"""Take many runs of a policy forward, on a stored model or on functions."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.diagnose import actions_at, check_state, first_pair, one_path
from mdpkit.compiler.runner import Runner, run
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import payoff_name, signed
from mdpkit.policy.base import Policy
from mdpkit.policy.following import check_feasible
from mdpkit.policy.reading import policy_rows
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


class Loop(NamedTuple):
    advance: Callable[[int, int, int], None]
    """Takes the runs from one up to another until a step."""
    work: int
    """Of a step."""


class Leg(NamedTuple):
    """Steps that one loop makes."""

    first: int
    end: int
    loop: Loop


def advance_runs(model: Model | MDP, policy: Policy, batch: Batch) -> Done:
    if isinstance(model, MDP):
        return _stored(model, policy, batch)
    functions = policy.at_time(0).user_functions()
    return run(model, lambda runner: _functional(runner, policy, batch), "simulate", batch.threads, functions)


def _legs(policy: Policy, batch: Batch, loop_of: Callable[[Policy], Loop]) -> Iterator[Leg]:
    return (Leg(first, end, loop_of(policy.at_time(first))) for first, end in policy.stretches(batch.setting.steps))


def _stored(mdp: MDP, policy: Policy, batch: Batch) -> Done:
    given = mdp.start if batch.starts is None else mdp.state_labels.positions(label_array(batch.starts))
    assert given is not None
    runs, trace = stored_start(given, batch)
    runs.ended[:] = mdp.terminal[runs.state[:, 0]]
    legs = _legs(policy, batch, lambda stage: stored_loop(mdp, stage, batch.setting, runs, trace))
    marked = advance(legs, runs, batch, batch.threads)
    made, columns = steps_made(batch, runs)
    last = runs.state[:, 0]
    worth = signed(mdp.terminal_reward[last], mdp.sense)
    return Done(runs, worth, columns | stored_columns(mdp, trace, made), (mdp.state_labels, last), marked)


def stored_start(start: Array, batch: Batch) -> tuple[Runs, Trace]:
    """From a probability for each state or, if the batch has its own starts, from their positions."""
    if batch.starts is None:
        possible = np.flatnonzero(start)
        start = possible[_draw_starts(batch, start[possible])]
    traced = _traced_steps(batch)
    trace = Trace(np.empty((traced, 1), np.int64), np.empty((traced, 1), np.int64), np.empty(traced))
    return _new_runs(start[:, None].copy(), batch.spent), trace


def stored_loop(mdp: MDP, policy: Policy, setting: Setting, runs: Runs, trace: Trace) -> Loop:
    arguments = setting, runs, trace, policy_rows(mdp, policy), mdp.rows, mdp.payoffs
    return Loop(lambda begin, end, until: episodes.stored_runs(begin, end, until, *arguments), _WORK_PER_STEP)


def stored_columns(mdp: MDP, trace: Trace, made: Ints) -> Columns:
    columns = mdp.state_labels.columns(trace.state[made, 0])
    columns |= mdp.action_labels.columns(mdp.action_code[trace.action[made, 0]])
    return columns | {payoff_name(mdp.sense): trace.payoff[made]}


def _functional(runner: Runner, policy: Policy, batch: Batch) -> Done:
    runs, trace = model_start(runner, batch)
    legs = _legs(policy, batch, lambda stage: model_loop(runner, stage, batch.setting, runs, trace, runner))
    marked = advance(legs, runs, batch, runner.threads)
    columns = model_columns(runner, runs, trace, batch)
    labels, last = runner.encode("state", runs.state, exact=True)
    if not batch.setting.steps:  # no loop has looked
        runs.ended[:] = [not actions_at(runner.model, state) for state in labels.listed(last)]
    return Done(runs, worth_of(runner.model, labels, last), columns, (labels, last), marked)


def model_start(runner: Runner, batch: Batch) -> tuple[Runs, Trace]:
    model, traced = runner.model, _traced_steps(batch)
    if pair := first_pair(model):
        runner.spend((batch.setting.steps - batch.spent).sum() * (2 + sum(map(len, one_path(model, *pair)))))
    if batch.starts is None:
        possible, weights = model.starts()
        runs = _new_runs(runner.column_of("state", possible)[_draw_starts(batch, weights)], batch.spent)
    else:
        runs = _new_runs(runner.column_of("state", batch.starts), batch.spent)
    return runs, Trace(runner.empty("state", traced), runner.empty("action", traced), np.empty(traced))


def model_loop(
    runner: Runner, policy: Policy, setting: Setting, runs: Runs, trace: Trace, ahead: Runner | None
) -> Loop:
    """The next states must be on the grid of the model `ahead`, if it has one."""
    bounds = ahead if ahead and ahead.model.grid is not None else None
    grid = bounds.grid_index() if bounds else runner.growing_index(runs.state[:0], 0)
    arguments = setting, runs, trace, *policy.in_loop(runner), bounds is not None, grid

    def blame(run: int) -> None:
        state = runner.label("state", runs.state, run)
        check_state(runner.model, state, bounds.model.grid_labels() if bounds else None)
        check_feasible(runner.model, policy, state)

    def loop(*block: int) -> None:
        runner.call(episodes.model_runs, blame, runner.dynamics, *block, *arguments)

    return Loop(loop, max(_WORK_PER_STEP, policy.work_per_decision()))


def model_columns(runner: Runner, runs: Runs, trace: Trace, batch: Batch) -> Columns:
    made, columns = steps_made(batch, runs)
    if batch.traced:
        for kind, column in (("state", trace.state), ("action", trace.action)):
            labels, positions = runner.encode(kind, column[made], exact=False)
            columns |= labels.columns(positions)
    return columns | {payoff_name(runner.model.sense): trace.payoff[made]}


def worth_of(model: Model, labels: Labels, positions: Ints) -> Floats:
    """What the model pays for ending in some states."""
    worth, ends = np.zeros(len(labels)), model.ends()
    if any(ends.values()):
        worth[:] = [ends.get(state, 0.0) for state in labels.listed(np.arange(len(labels)))]
    return worth[positions]


def check_choice(model: Model, policy: Policy, state: Any) -> None:
    """Raise `ModelError` if the model or the policy is at fault in this state."""
    check_state(model, state, None if model.grid is None else model.grid_labels())
    check_feasible(model, policy, state)


def _draw_starts(batch: Batch, weights: Floats) -> Ints:
    drawn = np.empty(len(batch.spent), np.int64)
    episodes.draw_starts(batch.setting, weights.cumsum(), drawn)
    return drawn


def _new_runs(states: Array, spent: Ints) -> Runs:
    n = len(states)
    return Runs(states, spent.copy(), np.zeros(n, bool), np.ones(n), np.zeros(n), np.zeros(n))


def _traced_steps(batch: Batch) -> int:
    return len(batch.spent) * batch.setting.steps if batch.traced else 0


def advance(legs: Iterable[Leg], runs: Runs, batch: Batch, threads: int | None) -> Floats:
    """Returns `Done.marked`."""
    marked = np.zeros((len(batch.marks), len(runs.total)))
    for first, end, (loop, work) in legs:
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


def steps_made(batch: Batch, runs: Runs) -> tuple[Ints, Columns]:
    """The entries of the trace that were written, and their runs and steps."""
    steps = batch.setting.steps
    made = np.flatnonzero(np.arange(steps) < runs.length[:, None]) if batch.traced else np.empty(0, np.int64)
    run, step = np.divmod(made, max(steps, 1))
    return made, {"run": batch.setting.first_run + run, "step": step}
