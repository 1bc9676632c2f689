"""The one file that talks to HiGHS."""

import math
from collections.abc import Callable
from typing import Any, Literal

import highspy
import numpy as np
from scipy import sparse

from mdpkit.runtime.jit import Floats, Ints

Status = Literal["optimal", "infeasible", "unbounded", "expired", "failed"]

_OPTIONS = {
    "output_flag": False,
    "solver": "simplex",  # the only one that starts from the last solution
    "presolve": "off",  # it would throw that start away, and blur infeasible with unbounded
    # Tighter than the defaults. No proven bound rests on them, since the answer is certified afterwards.
    "primal_feasibility_tolerance": 1e-9,
    "dual_feasibility_tolerance": 1e-9,
    "small_matrix_value": 1e-12,  # smaller entries are dropped; HiGHS allows no lower setting
}
_STATUSES: dict[str, Status] = {"kOptimal": "optimal", "kInfeasible": "infeasible", "kUnbounded": "unbounded"}
_DUAL_SIMPLEX, _PRIMAL_SIMPLEX = 1, 4
_STRATEGIES = (_DUAL_SIMPLEX, _PRIMAL_SIMPLEX, _DUAL_SIMPLEX)  # tried in turn; all but the first start afresh
_SLICE_SECONDS = 1.0  # between chances for Ctrl-C


class Program:
    """max cost'x, for x ≥ 0 with each row between its bounds. Columns may be added; each run goes on from the last.

    HiGHS drops tiny entries and reads huge ones as infinite, so callers scale their data to be near 1.
    """

    def __init__(self, lower: Floats, upper: Floats) -> None:
        self._highs = highspy.Highs()
        for name, value in _OPTIONS.items():
            self._checked(self._highs.setOptionValue(name, value))
        first = np.zeros(len(lower), np.int32)
        no_entries = np.empty(0, np.int32)
        self._checked(self._highs.addRows(len(lower), lower, upper, 0, first, no_entries, no_entries))

    def add_columns(self, cost: Floats, entries: Any) -> None:
        """`entries` has a row for each new column."""
        if not isinstance(entries, np.ndarray):
            entries = sparse.csr_array(entries, copy=True)
            entries.sum_duplicates()
            first, rows, values = entries.indptr[:-1], entries.indices, entries.data
        else:
            n, width = entries.shape
            first, rows, values = np.arange(n) * width, np.tile(np.arange(width), n), entries.ravel()
        lower, upper = np.zeros(len(cost)), np.full(len(cost), math.inf)
        self._checked(self._highs.addCols(len(cost), -cost, lower, upper, len(values), first, rows, values))

    def set_costs(self, cost: Floats) -> None:
        self._checked(self._highs.changeColsCost(len(cost), np.arange(len(cost)), -cost))

    def cap_columns(self, columns: Ints, most: float) -> None:
        n = len(columns)
        self._checked(self._highs.changeColsBounds(n, columns, np.zeros(n), np.full(n, most)))

    def set_rows(self, lower: Floats, upper: Floats) -> None:
        self._checked(self._highs.changeRowsBounds(len(lower), np.arange(len(lower)), lower, upper))

    def run(self, expired: Callable[[], bool] = lambda: False) -> Status:
        for strategy in _STRATEGIES:
            self._highs.setOptionValue("simplex_strategy", strategy)
            while (status := self._run_a_while()) == "kTimeLimit":
                if expired():
                    return "expired"
            if status in _STATUSES:
                return _STATUSES[status]
            self._highs.clearSolver()  # an old basis can be too ill-conditioned to go on from
        return "failed"

    def solution(self) -> tuple[Floats, Floats]:
        """x, and what a unit more of each row's bound would add to the maximum."""
        solution = self._highs.getSolution()
        return np.array(solution.col_value).clip(0), -np.array(solution.row_dual)

    def _run_a_while(self) -> str:
        # Its clock adds up over runs.
        self._highs.setOptionValue("time_limit", self._highs.getRunTime() + _SLICE_SECONDS)
        # The simplex method uses one thread. By default HiGHS would start a pool of them, which a fork would lose.
        self._highs.setOptionValue("threads", 1)
        if self._highs.run() == highspy.HighsStatus.kError and self._highs.getModelStatus().name == "kNotset":
            self._highs.setOptionValue("threads", 0)  # the user's own code has a pool, and HiGHS insists on its size
            self._highs.run()
        else:
            highspy.Highs.resetGlobalScheduler(False)  # or else the user's own code would be held to one thread
        return str(self._highs.getModelStatus().name)

    @staticmethod
    def _checked(status: Any) -> None:
        if status == highspy.HighsStatus.kError:
            raise ValueError("The linear program has numbers too far apart for its solver. Rescale the payoffs.")
