"""An interior-point method for a linear program with few weights x and many slacks σ that share one budget:

    min g'x + pull/2·|x|²   subject to   Ax + Eσ ≥ b   and   Σσ ≤ budget + saving'x.

A row of E holds at most one 1, so the slacks drop out of Newton's equations, which leaves a system as small as x. The
slight pull towards 0 keeps that system regular, and x finite. The steps are Mehrotra's (1992).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from mdpkit.approximation.generation import IllConditionedError
from mdpkit.features.basis import Matrix
from mdpkit.runtime.deadline import check_deadline
from mdpkit.runtime.jit import Floats

_WANTED, _ACCEPTED = 1e-10, 1e-7  # relative errors, the second once progress stalls; accuracy rests on them
_MOST_STEPS, _PATIENCE = 300, 5  # steps in all, and without progress; only speed rests on them
_NEARLY_ALL = 0.995  # of the way to the boundary that a step goes; only speed rests on it


class Budgeted(NamedTuple):
    g: Floats
    pull: float
    A: Matrix
    E: sparse.csr_array
    b: Floats
    budget: float
    saving: Floats


class _Point(NamedTuple):
    """A point of the method, or a step between two. The last entries of `surplus` and `duals` are the budget's."""

    x: Floats
    slacks: Floats
    surplus: Floats
    duals: Floats


def solve_budgeted(lp: Budgeted) -> tuple[Floats, Floats]:
    """x, and the duals of the rows and then of the budget."""
    point = best = _start(lp)
    least, waited = np.inf, 0
    for _ in range(_MOST_STEPS):
        check_deadline()
        newton = _Newton(lp, point)
        waited += 1
        if newton.error < least:
            best, least, waited = point, newton.error, 0
        if least < _WANTED or (least < _ACCEPTED and waited > _PATIENCE) or not np.isfinite(newton.error):
            break
        point = _stepped(point, newton.solver())
    if least > _ACCEPTED:
        raise IllConditionedError
    return best.x, best.duals


def _start(lp: Budgeted) -> _Point:
    """Far inside: too large a start costs a few steps, and too small a one hundreds."""
    size = 100 * (float(np.abs(lp.b).mean()) if lp.b.any() else 1.0)
    surplus = np.r_[np.abs(lp.b) + size, max(lp.budget, size * max(lp.E.shape[1], 1))]
    return _Point(np.zeros(len(lp.g)), np.zeros(lp.E.shape[1]), surplus, 1e4 * np.r_[size / surplus[:-1], 1.0])


def _stepped(point: _Point, towards: Callable[[Floats], _Point]) -> _Point:
    products = point.surplus * point.duals
    trial = towards(-products)
    reached = _moved(point, trial, 1.0)
    centring = (reached.surplus @ reached.duals / products.sum()) ** 2
    return _moved(point, towards(centring * products.mean() - products - trial.surplus * trial.duals), _NEARLY_ALL)


def _moved(point: _Point, step: _Point, share: float) -> _Point:
    """A whole step, or that share of the way to the boundary if it is nearer."""
    primal = share / max(float((-step.surplus / point.surplus).max()), share)
    dual = share / max(float((-step.duals / point.duals).max()), share)
    x, slacks, surplus = (now + primal * change for now, change in zip(point[:3], step[:3], strict=True))
    return _Point(x, slacks, surplus, point.duals + dual * step.duals)


class _Newton:
    """The conditions of optimality, linearised at a point."""

    def __init__(self, lp: Budgeted, point: _Point) -> None:
        self._lp, self._point = lp, point
        x, slacks, surplus, duals = point
        price = duals[-1]
        left = lp.A @ x + lp.E @ slacks
        self._primal = surplus + np.r_[lp.b - left, slacks.sum() - lp.saving @ x - lp.budget]
        self._dual_x = lp.g + lp.pull * x - duals[:-1] @ lp.A - price * lp.saving
        self._dual_slacks = price - duals[:-1] @ lp.E
        size = 1 + np.abs(x).max()
        self.error = max(
            np.abs(self._primal[:-1] / (size + np.abs(lp.b))).max(initial=0),
            abs(self._primal[-1]) / (size * len(surplus) + abs(lp.budget)),
            np.abs(self._dual_x).max() / (np.abs(lp.g).max() + price * (1 + np.abs(lp.saving).max())),
            np.abs(self._dual_slacks).max(initial=0) / (1 + price),
            surplus @ duals / (size * np.abs(lp.g).max()),
        )

    def solver(self) -> Callable[[Floats], _Point]:
        """From the change wanted in each surplus times its dual, to the step."""
        lp, surplus, duals = self._lp, self._point.surplus, self._point.duals
        ratio = duals / surplus
        weighted = sparse.diags_array(ratio[:-1])
        totals = ratio[:-1] @ lp.E
        means = (sparse.diags_array(1 / totals) @ lp.E.T @ weighted) @ lp.A
        centred = lp.A - lp.E @ means  # first, for the normal equations would lose all their digits in the subtraction
        normal = sparse.csc_array(centred.T @ (weighted @ centred)) + lp.pull * sparse.eye_array(len(lp.g))
        border, corner = (lp.saving + means.sum(axis=0))[None], (1 / totals).sum() + 1 / ratio[-1]
        factors = splu(sparse.block_array([[normal, -border.T], [border, [[corner]]]], format="csc"))

        def step(change: Floats) -> _Point:
            push = change / surplus + ratio * self._primal
            alone = (push[:-1] @ lp.E - self._dual_slacks) / totals
            top = push[:-1] @ centred + self._dual_slacks @ means - self._dual_x
            solution = factors.solve(np.r_[top, push[-1] / ratio[-1] + alone.sum()])
            x, price = solution[:-1], solution[-1]
            shared = alone - price / totals
            left = centred @ x + lp.E @ shared
            surpluses = np.r_[left - self._primal[:-1], (change[-1] - surplus[-1] * price) / duals[-1]]
            return _Point(x, shared - means @ x, surpluses, np.r_[push[:-1] - ratio[:-1] * left, price])

        return step
