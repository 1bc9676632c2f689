"""min g'r subject to Ar ≥ b, for few weights r and very many rows.

Few rows bind, so HiGHS sees only those that some earlier solution violated. It gets them as columns of the dual,
max b'λ subject to A'λ = g and λ ≥ 0, whose basis is no larger than r.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mdpkit.errors import ModelError
from mdpkit.features.basis import Matrix
from mdpkit.features.whitening import whitening
from mdpkit.runtime.deadline import check_deadline
from mdpkit.runtime.highs import Program
from mdpkit.runtime.jit import Floats, Ints, reordering_kernel, unsigned
from mdpkit.runtime.threads import Blocks

TOLERANCE = 1e-9  # a relative violation that counts as none; accuracy rests on it

# Only speed and conditioning rest on these.
_FIRST_ROWS, _ROWS_PER_ROUND = 8, 2  # for each weight
_SAMPLED_ROWS = 1000  # from which the scales are taken
_UNIT_QUANTILE = 0.1  # of the payoffs' sizes; low, so that penalties do not set the unit
_LARGEST_COST = 1e12  # that HiGHS is given


class IllConditionedError(ModelError):
    def __str__(self) -> str:
        return (
            "The linear program is too ill-conditioned to solve. Use fewer or less alike features, "
            "or constraints at more states."
        )


class Optimum(NamedTuple):
    weights: Floats
    duals: Floats


class Ray(NamedTuple):
    """A direction in which the objective falls for ever."""

    direction: Floats


class Generation:
    """With r = rotation·x·unit, and the rows divided by the unit, the numbers that HiGHS sees are near 1."""

    def __init__(self, A: Matrix, b: Floats, g: Floats) -> None:
        """The objective `g` can change later; here it helps to find scales."""
        self._A, self._b = A, b
        k = A.shape[1]
        sample = spread(len(b), max(_SAMPLED_ROWS, 4 * k))
        typical = A if sparse.issparse(A) else A[sample]
        self.rotation = whitening(typical, invertible=True, if_zero=np.where(g != 0, np.abs(g), 1))
        sizes = np.abs(b[sample])
        unit = np.quantile(sizes[sizes > 0], _UNIT_QUANTILE) if sizes.any() else np.abs(b).max(initial=0)
        self.unit = float(unit) or 1.0
        self._program = Program(np.zeros(k), np.zeros(k))
        # Artificial columns let the dual's rows be missed. They are allowed only while looking for a ray.
        self._program.add_columns(np.zeros(2 * k), sparse.vstack([sparse.eye_array(k), -sparse.eye_array(k)]))
        self._artificial = np.arange(2 * k)
        self._program.cap_columns(self._artificial, 0.0)
        self.active = np.empty(0, np.int64)
        """The rows that HiGHS has."""
        self._norms = np.empty(0)
        self._activate(spread(len(b), _FIRST_ROWS * k + 100))

    def minimise(self, g: Floats) -> Optimum | Ray | None:
        """None if no weights satisfy the rows."""
        target = g @ self.rotation
        scale = float(np.abs(target).max()) or 1.0
        self._program.set_rows(target / scale, target / scale)
        status = self._generate(self._violations)
        if status in ("infeasible", "failed"):
            if (ray := self._find_ray()) is not None:
                return Ray(ray)
            status = self._generate(self._violations)
        if status == "unbounded":
            return None
        if status != "optimal":
            raise IllConditionedError
        x, y = self._program.solution()
        duals = np.zeros(len(self._b))
        duals[self.active] = x[len(self._artificial) :] * scale / self._norms
        binding = float(duals[self.active] @ np.abs(self._b[self.active]) / (duals.sum() or 1))
        if 0 < binding < self.unit / 100:  # the unit was that of penalties that do not bind
            self.unit = binding
            self._price()
            return self.minimise(g)
        return Optimum(self.rotation @ y * self.unit, duals)

    def _generate(self, violations: Callable[[Floats], Floats], *, priced: bool = True) -> str:
        while (status := self._program.run()) == "optimal":
            check_deadline()
            violation = violations(self.rotation @ self._program.solution()[1])
            violation[self.active] = 0
            violated = np.flatnonzero(violation > 0)
            if not len(violated):
                break
            most = min(_ROWS_PER_ROUND * self._A.shape[1] + 10, len(violated))
            worst = violated[np.argpartition(violation[violated], -most)[-most:]]
            # The worst rows tend to be near copies of each other, so take some from all over as well.
            worst = worst[::2] if most < len(violated) else worst
            self._activate(np.union1d(worst, violated[spread(len(violated), most)]), priced)
        return status

    def _violations(self, scaled: Floats) -> Floats:
        return excess(self._b, self._A, scaled * self.unit, TOLERANCE * self.unit)

    def _find_ray(self) -> Floats | None:
        """min g'ρ subject to Aρ ≥ 0 and |ρ| ≤ 1. If that is 0, the rows gathered on the way bound the objective."""
        self._program.cap_columns(self._artificial, np.inf)
        self._program.set_costs(np.r_[-np.ones(len(self._artificial)), np.zeros(len(self.active))])
        status = self._generate(lambda ray: excess(0 * self._b, self._A, ray, TOLERANCE), priced=False)
        x, y = self._program.solution()
        self._program.cap_columns(self._artificial, 0.0)
        self._price()
        return self.rotation @ y if status == "optimal" and x[self._artificial].sum() > TOLERANCE else None

    def _price(self) -> None:
        self._program.set_costs(np.r_[np.zeros(len(self._artificial)), self._costs(self.active, self._norms)])

    def _activate(self, rows: Ints, priced: bool = True) -> None:
        entries = self._A[rows] @ self.rotation
        norms = np.sqrt((entries * entries).sum(axis=1))
        norms[norms == 0] = 1
        self._program.add_columns(self._costs(rows, norms) if priced else np.zeros(len(rows)), entries / norms[:, None])
        self.active, self._norms = np.r_[self.active, rows], np.r_[self._norms, norms]

    def _costs(self, rows: Ints, norms: Floats) -> Floats:
        costs: Floats = (self._b[rows] / norms / self.unit).clip(-_LARGEST_COST)
        return costs


def excess(b: Floats, A: Matrix, r: Floats, margin: float) -> Floats:
    """b - Ar - margin. BLAS is no quicker at this, and its threads spin on afterwards in the way of ours."""
    out: Floats = b - margin
    if not isinstance(A, np.ndarray):
        out -= A @ r
    else:
        Blocks(len(b), A.size // 4).run(_subtract_products, np.ascontiguousarray(A), r, out)
    return out


@reordering_kernel
def _subtract_products(begin: int, end: int, A: Floats, r: Floats, out: Floats) -> None:
    for i in range(unsigned(begin), unsigned(end)):
        total = 0.0
        for j in range(unsigned(len(r))):
            total += A[i, j] * r[j]
        out[i] -= total


def spread(n: int, count: int) -> Ints:
    """Up to `count` of range(n), spread by the golden ratio so as not to fall in step with the actions."""
    return np.arange(n) if n <= count else np.unique((np.arange(count) * 0.6180339887498949 % 1 * n).astype(np.int64))
