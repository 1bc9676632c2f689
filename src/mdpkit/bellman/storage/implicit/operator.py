"""The Bellman operator of a `Model` whose transitions are not stored."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mdpkit.bellman.operator import Backup, Chain, LazyPolicy, Rounding
from mdpkit.bellman.rules.rule import Rule, apply_rule
from mdpkit.bellman.storage.host import HostOperator, has_few_actions
from mdpkit.bellman.storage.implicit import loop
from mdpkit.bellman.storage.implicit.chain import RecomputedChain, TabulatedChain, worth_storing
from mdpkit.bellman.storage.implicit.loop import Weights, following, on_states
from mdpkit.bellman.vectors import ranges_of
from mdpkit.compiler.implicit import Implicit
from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.tabulate import Size
from mdpkit.model.rows import offsets
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Array, Floats, as_unsigned, frozen
from mdpkit.runtime.memory import require_room
from mdpkit.runtime.rounding import UNIT
from mdpkit.runtime.threads import Blocks

T = TypeVar("T")

_BYTES_PER_PAIR = 64  # under a rule; only the check for memory rests on it


class _OnFunctions(HostOperator):
    def __init__(self, process: Implicit, threads: int | None) -> None:
        super().__init__(process, threads, None)
        self._process, self._dynamics = process, process.runner.dynamics
        self._blocks = process.size.blocks(process.n_states, process.runner.threads)
        self._weights = Weights(1.0, process.discount)
        self.gauss_seidel_pays = has_few_actions(process)

    def sharpen(self) -> None:
        self._weights = self._weights._replace(compensated=True)

    def _run(self, blocks: Blocks, function: Callable[..., T], dynamics: Dynamics, *arguments: Any) -> list[T]:
        return blocks.run(
            lambda begin, end: on_states(self._process, function, dynamics, range(begin, end), *arguments)
        )

    def _there_and_back(self, sweep: Callable[..., Any], *arguments: Any) -> None:
        forwards = [range(*block) for block in self._blocks.ranges]
        for states in [*forwards, *(block[::-1] for block in reversed(forwards))]:
            on_states(self._process, sweep, self._dynamics, states, *arguments)

    def _rounding(self) -> Rounding:
        """Each Q-factor is divided by its row's sum, which doubles the depth but makes any rescaling exact."""
        process, longest = self._process, self._process.longest
        depth = 5 + longest**2 * UNIT if self._weights.compensated else 2 * longest + 1
        mass = min(process.mass_error + longest**2 * UNIT**2, (2 * longest + 2) * UNIT)
        return Rounding(depth, mass, process.largest_reward, process.cancelled_reward, reward_depth=2 * longest + 8)


class ImplicitOperator(_OnFunctions):
    """With the maximum, in memory proportional to the states."""

    def __init__(self, process: Implicit, threads: int | None) -> None:
        super().__init__(process, threads)
        self._one_actions_share = process.n_states / max(process.n_pairs, 1)
        outcomes = self._one_actions_share * process.size.outcomes
        self._policy_size = Size(process.n_states, outcomes, outcomes)

    def backup(self, v: Floats, times: int = 1) -> Backup:
        out, policy = np.empty(len(v)), self._empty_policy()
        arguments = self._weights, self._process.terminal_reward, v, out, policy
        tallies = self._run(self._blocks, loop.maximise, self._dynamics, *arguments)
        return Backup(v, out, policy, *ranges_of(tallies), self._rounding())

    def gauss_seidel(self, v: Floats, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Floats:
        assert bonus == 0
        v = self.shifted(v, shift)
        arguments = self._weights, self._process.terminal_reward, v, v, self._empty_policy()
        self._there_and_back(loop.maximise, *arguments)
        return v

    def chain(self) -> Chain:
        if worth_storing(self._policy_size):
            return TabulatedChain(self._process, self._policy_size, self.space, self.notes)
        return RecomputedChain(self._expect, self.space, self.discount, cost=min(self._one_actions_share, 1))

    def _expect(self, policy: Array, discount: float, x: Floats, out: Floats) -> None:
        blocks = self._policy_size.blocks(len(x), self._process.runner.threads)
        arguments = Weights(0.0, discount), frozen(np.zeros(len(x))), x, out, self._empty_policy()
        self._run(blocks, loop.maximise, following(self._process, policy), *arguments)

    def _empty_policy(self) -> Array:
        return self._process.runner.empty("action", self._process.n_states)


class ImplicitRuleOperator(_OnFunctions):
    """With any other backup rule. Its policies are a probability for each pair, so memory follows the pairs."""

    def __init__(self, process: Implicit, rule: Rule, threads: int | None) -> None:
        super().__init__(process, threads)
        require_room(_BYTES_PER_PAIR * process.n_pairs, f"A probability for each of {process.n_pairs:,} pairs")
        counts = np.empty(process.n_states, np.int64)
        self._run(self._blocks, loop.count_actions, self._dynamics, counts)
        self._most_actions = int(counts.max())
        self._rule, self._rule_scale = rule, rule.rounding_scale(self._most_actions)
        self._first_pair = offsets(counts).astype(np.int64)
        self._pair_state = np.repeat(np.arange(process.n_states), counts)
        self._actions = process.runner.empty("action", len(self._pair_state))

    def backup(self, v: Floats, times: int = 1) -> Backup:
        out, q = np.empty(len(v)), self._q_factors(self._weights, v)
        first_pair = as_unsigned(self._first_pair)
        tallies = self._blocks.run(apply_rule, self._rule, first_pair, self._process.terminal_reward, v, q, out)
        return Backup(v, out, q, *ranges_of(tallies), self._rounding()._replace(rule_scale=self._rule_scale))

    def gauss_seidel(self, v: Floats, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Floats:
        assert bonus == 0
        v = self.shifted(v, shift)
        self._there_and_back(loop.sweep_by_rule, self._weights, self._rule, *np.empty((2, self._most_actions)), v)
        return v

    def to_policy(self, policy: Floats) -> LazyPolicy:
        actions, codes = self._process.runner.encode("action", self._actions, exact=False)
        return partial(TablePolicy, self._process.state_labels, self._first_pair, actions, codes, policy)

    def chain(self) -> Chain:
        return RecomputedChain(self._expect, self.space, self.discount, cost=1.0)

    def _expect(self, policy: Floats, discount: float, x: Floats, out: Floats) -> None:
        futures = np.where(policy > 0, self._q_factors(Weights(0.0, discount), x), 0.0)  # NaN where it is forbidden
        out[:] = np.bincount(self._pair_state, policy * futures, len(out))

    def _q_factors(self, weights: Weights, v: Floats) -> Floats:
        q = np.empty(len(self._pair_state))
        with np.errstate(invalid="ignore"):
            self._run(self._blocks, loop.q_factors, self._dynamics, weights, self._first_pair, v, q, self._actions)
        return q
