"""Linear solves with a randomised policy's chain, or with its transpose, as exactly as float64 allows."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from mdpkit.bellman.linear.elimination import solve_sparse
from mdpkit.bellman.linear.krylov import bicgstab
from mdpkit.bellman.operator import System
from mdpkit.bellman.storage.stored.rebuilt import MixedChain
from mdpkit.model.rows import Rows
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.rounding import UNIT

_AIM, _TOLERABLE = 32 * UNIT, 1e-12  # backward errors: the aim, and the most to stall at; accuracy rests on them

# Only speed rests on these.
_RUNS = 15  # of BiCGStab, before elimination is tried
_PLAIN_FAILURES, _PLAIN_PATIENCE = 2, 8  # of those without a preconditioner; see `System.patience`
_BEST_REDUCTION = 1e-14  # of the residual, that a run aims for


class PolicySystem:
    """I - αP, for the policy that a chain follows. `v` shows which states are best."""

    def __init__(self, chain: MixedChain, v: Floats, *, mixes_slowly: bool) -> None:
        self._chain, self._v = chain, v
        self._failures_left = 0 if mixes_slowly else _PLAIN_FAILURES
        self._P = chain.rows().to_scipy(len(v))

    def solve(self, rhs: Floats, guess: Floats, *, transposed: bool = False) -> Floats | None:
        """By iterative refinement of the guess. None if that fails, and elimination would take too much memory."""
        if not rhs.any():
            return np.zeros(len(rhs))
        chain, times = self._chain, self._times_transposed if transposed else self._times
        size = partial(np.linalg.norm, ord=1 if transposed else math.inf)  # the norm in which P has size 1
        x, residual = guess, rhs - times(guess)
        if size(residual) > size(rhs):
            x, residual = np.zeros(len(rhs)), rhs
        gaining = True
        for _ in range(_RUNS):
            error = float(size(residual) / (size(rhs) + size(x)))
            if error <= (_AIM if gaining else _TOLERABLE):
                return x
            system = self._preconditioned(transposed)
            reduction = max(_AIM / error / 2, _BEST_REDUCTION)
            step, reached = bicgstab(chain.space, system, residual.copy(), reduction, system.patience, lambda: False)
            left = rhs - times(x + step)
            gaining = bool(size(left) < size(residual) / 2)
            if gaining:
                x, residual = x + step, left
            if not reached and size(residual) > _TOLERABLE * (size(rhs) + size(x)):
                if self._failures_left:
                    self._failures_left -= 1
                else:
                    chain.reorder()
        P = (self._P.T if transposed else self._P).tocsr()
        return solve_sparse(Rows.of(P.indptr, P.indices, P.data), chain.discount, rhs)

    def _preconditioned(self, transposed: bool) -> System:
        if self._failures_left:
            times = self._times_transposed if transposed else self._times
            return _RightPreconditioned(times, lambda y: y, _PLAIN_PATIENCE)
        factors = self._chain.precondition(self._v)
        if transposed:
            return _RightPreconditioned(self._times_transposed, factors.solve_transposed, factors.patience)
        return factors

    def _times(self, x: Floats) -> Floats:
        product: Floats = x - self._chain.sweep(np.zeros(len(x)), x.copy(), 1)[0]
        return product

    def _times_transposed(self, x: Floats) -> Floats:
        product: Floats = x - self._chain.discount * (self._P.T @ x)
        return product


class _RightPreconditioned:
    exact = False

    def __init__(self, times: Callable[[Floats], Floats], inverse: Callable[[Floats], Floats], patience: int) -> None:
        self._times, self._inverse, self.patience = times, inverse, patience

    def transform(self, residual: Floats) -> Floats:
        return residual

    def apply(self, y: Floats, out: Floats) -> None:
        out[:] = self._times(self._inverse(y))

    def recover(self, y: Floats) -> Floats:
        return self._inverse(y)
