"""`approximate`, given only the model, the criterion and the time."""

import time
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

import mdpkit as mk
from benchmarks import workshop
from benchmarks.drafts import DRAFTS, Draft
from benchmarks.fresh import FRESH
from benchmarks.later_drafts import LATER_DRAFTS
from benchmarks.maps import MAPS
from benchmarks.routes import ROUTES
from benchmarks.stocks import STOCKS
from benchmarks.timing import run_parts
from mdpkit.planning import job

SEEDS = (1, 2, 3)


def plans(
    name: str, model: mk.Model, criterion: str | None, seconds: float, seeds: tuple[int, ...] = SEEDS
) -> Iterator[mk.Plan]:
    for seed in seeds:
        began = time.perf_counter()
        plan = mk.approximate(model, criterion, time_limit=seconds, seed=seed)
        print(f"{name}, seed {seed}: {plan!r} by {plan.verdict.winner}", end=", ")
        print(
            f"{plan.verdict.seconds:.1f} s of {seconds}, {time.perf_counter() - began:.1f} s with compilation",
            flush=True,
        )
        yield plan


def inventory() -> None:
    for lead, penalty, seconds in ((4, 4, 30), (6, 4, 30), (10, 4, 60), (10, 9, 60)):
        *_, plan = plans(f"lead {lead}, penalty {penalty}", mk.gallery.lost_sales(lead, penalty), "average", seconds)
        states = [tuple(state) for state in np.resize(plan.states, (2000, lead)).tolist()]
        plan.action(states[0])
        began = time.perf_counter()
        list(map(plan.action, states))
        print(f"  a decision takes {(time.perf_counter() - began) / len(states) * 1e6:.0f} µs")


def network() -> None:
    list(plans("network", mk.gallery.network(buffer=None), "average", 120))


def tetris() -> None:
    """With its 22 features, for half an hour. A good player outlasts the search's own games, so longer ones follow."""
    model = mk.gallery.tetris()
    plan = mk.approximate(model, "total", mk.gallery.tetris_features, time_limit=1800, seed=1)
    for tried in plan.verdict.tried:
        print(f"  {tried.seconds:6.0f} s  {tried.candidate:17} {tried.features:40} {tried.score:10.0f}")
    print(plan, flush=True)
    games = mk.simulate(model, plan, steps=750_000, runs=24, seed=2)
    low, high = games.mean_interval
    print(f"{games.mean:,.0f} lines ({low:,.0f} to {high:,.0f}); {games.cut_short.sum()} of 24 games were cut off")


def others() -> None:
    """The search alone: it is kept from listing the states, which would let it solve these exactly."""
    for build, criterion in workshop.MODELS.items():
        model = build()
        stored = mk.tabulate(model)
        best = mk.solve(stored, criterion=criterion).start_value
        with mock.patch.object(job, "count_states", return_value=None):
            for plan in plans(f"{build.__name__} ({stored.n_states:,} states)", model, criterion, 15, SEEDS[:1]):
                print(f"  {abs(mk.evaluate(stored, plan).start_value / best - 1):.2%} from the optimum, {best:.6g}")


def drafts() -> None:
    _against_their_optima(DRAFTS)


def later() -> None:
    _against_their_optima(LATER_DRAFTS)


def fresh() -> None:
    _against_their_optima(FRESH)


def stocks() -> None:
    _against_their_optima(STOCKS)


def maps() -> None:
    _against_their_optima(MAPS)


def routes() -> None:
    """The search is not told of the rule."""
    for build in ROUTES:
        model, criterion, rule = build()
        list(plans(build.__name__, model, criterion, 30, (4,)))
        runs = mk.simulate(model, rule, runs=2000, seed=1, criterion=criterion)
        print(f"  the rule: {runs!r}")


def _against_their_optima(builders: list[Callable[[], Draft]]) -> None:
    for build in builders:
        model, criterion, optimum = build()
        (plan,) = plans(build.__name__, model, criterion, 30, (4,))
        best = optimum()
        print(f"  {plan.score / best - 1:+.2%} from the optimum, {best:.6g}")


if __name__ == "__main__":
    run_parts(__doc__, inventory, network, tetris, others, drafts, later, fresh, stocks, maps, routes)
