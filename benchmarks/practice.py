"""What comes before and after a solve, timed beside it at a million states.

python -m benchmarks.practice [continuous] [explain] [thresholds] [sweep] [exports] [budgets]

SIDE=300 in the environment gives 300² states, and CPU=1 gives processor time. The budgets take many minutes.
"""

import functools
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import mdpkit as mk
from benchmarks.timing import run_parts

SIDE = int(os.environ.get("SIDE", 1000))  # the states are its square
CLOCK = time.process_time if os.environ.get("CPU") else time.perf_counter


class Desk(NamedTuple):
    """Two queues share a server. It may also hire help, at a wage."""

    side: int
    wage: float = 8.0


def actions(state, desk):
    return range(4)


def events(state, action, desk):
    first, second = state
    speed = 2.0 if action >= 2 else 1.0
    yield 0.45, (min(first + 1, desk.side - 1), second), 0.0
    yield 0.35, (first, min(second + 1, desk.side - 1)), 0.0
    if action % 2 == 0:
        yield speed * (first > 0), (first - 1, second), 0.0
    else:
        yield 0.9 * speed * (second > 0), (first, second - 1), 0.0


def running(state, action, desk):
    first, second = state
    return first + 0.02 * first**2 + 1.5 * second + desk.wage * (action >= 2)


def desk(side, interest=0.03):
    terms = {"grid": (side, side), "start": (0, 0), "fields": "first second", "sense": "min"}
    return mk.continuous(actions, events, running, interest, params=Desk(side), **terms)


def timed(job):
    began = CLOCK()
    result = job()
    return CLOCK() - began, result


@functools.cache
def solved():
    """The model, its solution, and the seconds of a solve once all is compiled."""
    model = desk(SIDE)
    mk.solve(model)
    seconds, solution = timed(lambda: mk.solve(model))
    print(f"{'solve':<34}{seconds:8.3f} s  {solution!r}", flush=True)
    return model, solution, seconds


def show(name, job, count=1, *, warm_up=True, against=None):
    if warm_up:
        job()
    seconds, result = timed(job)
    print(f"{name:<34}{seconds / count:8.3f} s  {seconds / count / (against or solved()[2]):6.2f} solves", flush=True)
    return result


def continuous():
    mdp = solved()[1].mdp
    show("continuous, from functions", lambda: desk(SIDE))
    pair = np.repeat(np.arange(mdp.n_pairs), np.diff(mdp.P.indptr))
    table = {"state": mdp.state_codes()[pair], "action": mdp.pair_actions[pair], "next_state": mdp.P.indices}
    table |= {"rate": mdp.P.data * mdp.clock.rate, "cost_rate": mdp.payoffs[pair] / mdp.clock.weight}
    show(f"from a table of {len(pair):,} rates", lambda: mk.from_table(table, interest=0.03))


def explain():
    solution = solved()[1]
    print(show("explain", lambda: mk.explain(solution)))


def thresholds():
    """An inventory with a thousand prices, and a stored model that solves quickly."""

    def orders(state):
        return range(0, min(SIDE - state[0], 41), 10)

    def sell(state, order):
        stock, price = state
        for demand in (0, 5, 10):
            left = max(stock + order - demand, 0)
            cost = (20 + order * (1 + price / SIDE)) * (order > 0) + 0.2 * left + 9 * max(demand - stock - order, 0)
            yield 1 / 3, (left, (7 * price + demand) % SIDE), cost

    model = mk.Model(orders, sell, grid=(SIDE, SIDE), start=(0, 0), fields="stock price", discount=0.95, sense="min")
    mk.solve(model)
    seconds, solution = timed(lambda: mk.solve(model))
    print(f"{'solve of the inventory':<34}{seconds:8.3f} s", flush=True)
    print(show("explain", lambda: mk.explain(solution), against=seconds))
    show("visits", lambda: mk.visits(solution), against=seconds)


def sweep():
    model = solved()[0]
    frame = show("sweep, for each of 5 settings", lambda: mk.sweep(model, wage=[6, 7, 8, 9, 10]), 5, warm_up=False)
    print(frame)
    show("plot of the sweep", lambda: mk.plot(frame))


def exports():
    model, solution, _ = solved()
    with tempfile.TemporaryDirectory() as folder:
        print(f"    {len(show('visits', lambda: mk.visits(solution))):,} states")
        show("workbook of those, with pivots", lambda: mk.save(solution, Path(folder, "a.xlsx"), visited=True))
        show("value_grid and policy_grid", lambda: (solution.value_grid, solution.policy_grid))
        show("q_table", solution.q_table)
        show("transition_matrix", solution.transition_matrix)
        show("to_pandas", solution.to_pandas)
        show("plot with a line for each value", lambda: mk.plot(solution, Path(folder, "a.png"), by="second"))
        runs = mk.simulate(solution.mdp, solution, 1000, 1000, 0, trajectories=True)
        show("plot of a million steps", lambda: mk.plot(runs, Path(folder, "b.png")))
    show("to_gymnasium", lambda: mk.to_gymnasium(model).reset())


def budgets():
    mdp = solved()[1].mdp.replace(interest=0)
    seconds, _ = timed(lambda: mk.solve(mdp))
    print(f"{'solve, on average':<34}{seconds:8.3f} s", flush=True)
    helped = {"help": (mdp.pair_actions >= 2, 0.05)}
    print(show("a budget on average", lambda: mk.solve_constrained(mdp, helped), warm_up=False, against=seconds))


if __name__ == "__main__":
    run_parts(__doc__, continuous, explain, thresholds, sweep, exports, budgets)
