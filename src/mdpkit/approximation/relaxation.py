"""Solve one relaxed ALP. Where it is unbounded, follow the ray to states whose constraints cut it off."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mdpkit.approximation.architecture import Architecture, PairRows, reached_states, stacked
from mdpkit.approximation.generation import TOLERANCE, Generation, IllConditionedError, Optimum
from mdpkit.approximation.smoothing import Smoothed, solve_smoothed
from mdpkit.errors import ModelError, UnboundedError
from mdpkit.features.basis import Matrix
from mdpkit.model.labels import Labels, listing
from mdpkit.runtime.deadline import check_deadline
from mdpkit.runtime.jit import Floats, Ints

# The first state that cuts a ray barely does so. Where that leaves the program ill-conditioned, walk this much further.
_DEPTHS = (1, 20, 400)
_LONGEST_WALK = 20_000  # states, on all walks together, before the program counts as unbounded


class Inequalities(NamedTuple):
    """Ar + constant·offset ≥ b"""

    A: Matrix
    constant: Floats
    b: Floats

    @classmethod
    def of(cls, rows: PairRows, W: Matrix | None = None) -> "Inequalities":
        return cls(*(part if W is None else W.T @ part for part in (rows.A, rows.constant, rows.b)))

    def joined(self, other: "Inequalities") -> "Inequalities":
        return Inequalities(*(stacked(own, more, axis=0) for own, more in zip(self, other, strict=True)))


class Relaxed(NamedTuple):
    weights: Floats
    offset: float
    """The weight of a constant feature, which is added only if the program is infeasible without it."""
    objective: float
    duals: Floats
    added_states: list[Any]
    active_rows: int
    slack: float


class Slack(NamedTuple):
    budget: float
    state: Ints
    """Of each row, in order."""
    shares: Floats
    """In proportion to each state's weight in the mean."""

    def program(self, A: Matrix, b: Floats, duals: Floats) -> Smoothed:
        """Rows beyond those of its states, which were added to bound the program, get no slack."""
        added = len(b) - len(self.state)
        first = np.diff(self.state, prepend=-1) > 0
        state = np.r_[first, np.ones(added, bool)].cumsum() - 1
        shares = np.r_[self.shares[self.state[first]] / (self.shares.sum() or 1), np.zeros(added)]
        return Smoothed(A, b, state, shares, self.budget, np.bincount(state, duals) > 0)


def solve_relaxed(
    architecture: Architecture,
    states: Labels,
    c: Floats,
    rows: Inequalities,
    slack: Slack | None = None,
    *,
    own_constraints: bool,
    longest_walk: int = _LONGEST_WALK,
) -> Relaxed:
    """min Σ c(s)·value(s) over the given states. The user's own constraints are never added to."""
    features, acting, worth = architecture.features(states)
    totals = np.einsum("i,ij->j", c, features) if isinstance(features, np.ndarray) else c @ features  # no BLAS threads
    g = np.r_[totals, (c * acting).sum()]

    def lowest(ray: Floats) -> Any:
        return states[int(np.argmin(c * (features @ ray[:-1] + acting * ray[-1])))]

    for depth in _DEPTHS:
        try:
            steps = iter(range(longest_walk))  # shared by all the walks
            A, b, optimum, generation, added = _bounded(architecture, g, lowest, rows, own_constraints, depth, steps)
            break
        except IllConditionedError:
            if depth == _DEPTHS[-1]:
                raise
    if slack and (smoothed := slack.program(A, b, optimum.duals)).shares.any():
        optimum = solve_smoothed(smoothed, g[: A.shape[1]], optimum.weights, generation.rotation, generation.unit)
    point = np.r_[optimum.weights, 0.0][: len(g)]  # with the offset last
    budget = slack.budget if slack else 0.0
    objective = float(g @ point + (c * worth).sum())
    return Relaxed(point[:-1], float(point[-1]), objective, optimum.duals, added, len(generation.active), budget)


def _bounded(
    architecture: Architecture,
    g: Floats,
    lowest: Callable[[Floats], Any],
    rows: Inequalities,
    own_constraints: bool,
    depth: int,
    steps: Iterator[int],
) -> tuple[Matrix, Floats, Optimum, Generation, list[Any]]:
    """A and b with any rows that were added, their solution, its solver, and the states of the added rows."""
    added: list[Any] = []
    with_constant = False
    while True:
        A = stacked(rows.A, rows.constant[:, None], axis=1) if with_constant else rows.A
        generation = Generation(A, rows.b, g[: A.shape[1]])
        outcome = generation.minimise(g[: A.shape[1]])
        if outcome is None:  # infeasible
            if with_constant or (own_constraints and not added):
                raise ModelError(
                    "No weights satisfy these constraints. Add a constant feature, such as mk.features.polynomial(0)."
                )
            with_constant = True
            continue
        if isinstance(outcome, Optimum):
            break
        ray = np.r_[outcome.direction, 0.0][: len(g)]
        state, cut = _walk_down(architecture, lowest(ray), ray, steps, added, depth)
        added.append(state)
        rows = rows.joined(cut)
    if own_constraints and added:
        raise UnboundedError(
            f"These constraints leave the linear program unbounded. Those of the states {listing(added)} would "
            "bound it: add them, or leave constraints= out.",
            added,
        )
    return A, rows.b, outcome, generation, added


def _walk_down(
    architecture: Architecture, state: Any, ray: Floats, steps: Iterator[int], added: list[Any], depth: int
) -> tuple[Any, Inequalities]:
    """From a state whose value falls along the ray, to one whose constraints the ray violates.

    Where they hold, some successor's value falls faster by a factor of 1/α at least, which cannot go on for ever.
    """
    weights, offset = ray[:-1], ray[-1]
    found = None
    for _ in steps:
        check_deadline()
        rows = architecture.rows(reached_states(architecture.model, [state])[0])
        drift = rows.A @ weights + rows.constant * offset
        if state not in added and (drift < -TOLERANCE * (abs(rows.A) @ np.abs(weights) + abs(offset))).any():
            found = state, Inequalities.of(rows)
        if found:
            depth -= 1
        successors = [successor for branch in architecture.branches(state) for successor in branch.successors]
        if not (depth and successors):
            break
        labels = reached_states(architecture.model, successors)[0]
        features, acting, _ = architecture.features(labels)
        state, before = labels[int(np.argmin(features @ weights + acting * offset))], state
        if state == before:
            break
    if found:
        return found
    raise UnboundedError(
        f"The linear program is unbounded, and no state on the way to {state!r} has constraints that bound it. "
        "A feature may grow faster than the discount shrinks it, or nearly repeat others: leave it out.",
        added,
    )
