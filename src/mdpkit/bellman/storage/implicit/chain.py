"""One policy's rows of a `Model`: stored if they are short, and otherwise recomputed."""

import math

import numpy as np

from mdpkit.bellman.linear.polynomial import PolynomialSystem
from mdpkit.bellman.operator import Notes, Range, System
from mdpkit.bellman.storage.implicit.loop import following, maximise
from mdpkit.bellman.storage.stored.chain import StoredChain
from mdpkit.bellman.storage.stored.ordering import Orderings
from mdpkit.bellman.vectors import HostSpace
from mdpkit.compiler.implicit import Implicit
from mdpkit.compiler.tabulate import Size, store_dynamics
from mdpkit.runtime.jit import Array, Floats, frozen

_LONGEST_STORED = 64  # outcomes per state
_ALWAYS_STORED = 5_000_000  # outcomes in all
_DEGREE = 2


class ImplicitChain:
    def __init__(self, process: Implicit, space: HostSpace, notes: Notes) -> None:
        self.space, self._process, self._notes = space, process, notes
        n, share = process.n_states, process.n_states / max(process.n_pairs, 1)
        self._size = Size(n, share * process.size.outcomes, share * process.size.outcomes)
        self._stores = self._size.outcomes <= max(_LONGEST_STORED * n, _ALWAYS_STORED)
        self._stored: StoredChain | None = None
        self._policy: Array | None = None
        self.discount = process.discount
        self.cost = min(share, 1) / (4 if self._stores else 1)

    @property
    def scattered(self) -> bool:
        return self._stored is not None and self._stored.scattered

    def set_discount(self, discount: float) -> None:
        self.discount = discount
        if self._stored:
            self._stored.set_discount(discount)

    def follow(self, policy: Array) -> float:
        process, n = self._process, len(policy)
        changed = n if self._policy is None else int((policy != self._policy).reshape(n, -1).any(axis=1).sum())
        self._policy, self._dynamics = policy, following(process, policy)
        if changed and self._stores:
            self._stored = None  # before the next is built, so that memory holds one
            rows = store_dynamics(
                process.runner, self._dynamics, process.state_labels, process.index, self._size, math.inf
            )
            threads = process.runner.threads
            orderings = Orderings(rows, threads, self._notes)
            self._stored = StoredChain(rows, self.space, threads, orderings, rows.n_transitions)
            self._stored.set_discount(self.discount)
            self._stored.follow(-rows.terminal.astype(np.int32))
        return changed / n

    def sweep(self, rhs: Floats, x: Floats, times: int) -> tuple[Floats, Range, int]:
        if self._stored:
            return self._stored.sweep(rhs, x, times)
        self.step(1, rhs, 1, x, out := np.empty_like(x))
        return out, self.space.range_of_difference(out, x), 1

    def solve_directly(self, rhs: Floats) -> Floats | None:
        return self._stored.solve_directly(rhs) if self._stored else None

    def precondition(self, v: Floats) -> System:
        return self._stored.precondition(v) if self._stored else PolynomialSystem(self.space, self.step, _DEGREE)

    def reorder(self) -> None:
        if self._stored:
            self._stored.reorder()

    def step(self, weight: float, y: Floats, sign: float, x: Floats, out: Floats) -> None:
        process, n = self._process, len(x)
        arguments = False, 0.0, self.discount, frozen(np.zeros(n)), x, out, process.runner.empty("action", n)
        maximise(process, self._dynamics, self._size.blocks(n, process.runner.threads), *arguments)
        self.space.combine((weight, y), (sign, out), out=out)
