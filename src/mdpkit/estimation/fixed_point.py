"""The inner problem: the logit value for one reward after another, and linear solves with its policy's chain.

`Iterated` works through the operator and the default method, as `solve` does. `Eliminated` is the fast path for
models that are small or whose transitions stay in a band.
"""

import dataclasses

import numpy as np

from mdpkit.bellman.linear.pattern import Factors, factorize, sparse_factors, substitute, substitute_transposed
from mdpkit.bellman.operator import Notes
from mdpkit.bellman.rules.logit import Logit
from mdpkit.bellman.rules.rule import apply_rule
from mdpkit.bellman.storage.stored.backups import Pairs, q_factors
from mdpkit.bellman.storage.stored.operator import StoredRuleOperator
from mdpkit.bellman.storage.stored.refinement import PolicySystem
from mdpkit.criteria.discounted import DiscountedCertifier
from mdpkit.estimation.errors import EstimationError
from mdpkit.methods import auto
from mdpkit.methods.driver import run
from mdpkit.methods.goal import Goal
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows
from mdpkit.runtime.jit import Floats, as_unsigned, frozen, kernel

# The accuracy of the likelihood and of its derivatives rests on these.
_VALUE_TOLERANCE = 1e-10  # in temperatures
_LAST_STEP = 1e-6  # in temperatures; Newton's method leaves its square, which is rounding

_NEWTON_STEPS = 30  # after which the default method, with its Gauss-Seidel sweeps, does better (speed)


class Iterated:
    """Each solve starts from the one before.

    Attributes:
        source: v, the logit value up to a constant, which changes no choice.
        value: Tv.
        policy: Each pair's probability.
    """

    def __init__(self, mdp: MDP, rule: Logit, threads: int | None) -> None:
        self._mdp, self._rule, self._threads = mdp, rule, threads
        self._notes = Notes()
        self._warm = False
        self.source, self.value, self.policy = mdp.terminal_reward.copy(), np.empty(mdp.n_states), np.empty(mdp.n_pairs)

    def solve(self, reward: Floats) -> None:
        mdp = dataclasses.replace(self._mdp, reward=frozen(reward), largest_reward=float(np.abs(reward).max()))
        operator = StoredRuleOperator(mdp, self._rule, self._threads, notes=self._notes)
        goal = Goal(_VALUE_TOLERANCE * self._rule.temperature, None, None)
        goal.warm = self._warm
        found = run(auto.adaptive, DiscountedCertifier(operator), operator.vector(self.source), goal)
        if found.ending == "interrupted":
            raise KeyboardInterrupt
        self.source, self.value, self.policy, *_ = found.certificate.backup
        self._notes, self._warm = operator.notes, True
        self._notes.policy = None  # or the next solve would begin by building its chain
        self._chain = operator.chain()
        self.follow(self.policy)

    def follow(self, policy: Floats) -> None:
        """Set the policy of the linear solves. It is that of the last `solve` until then."""
        self._chain.follow(policy)
        self._notes.mixes_slowly &= not self._chain.scattered  # there, one slow solve must not make all the others dear
        self._system = PolicySystem(self._chain, self.source, mixes_slowly=self._notes.mixes_slowly)

    def linear(self, rhs: Floats, guess: Floats, *, transposed: bool = False) -> Floats:
        """The x with (I - αP)x = rhs, for the policy's chain P or for its transpose."""
        x = self._system.solve(rhs, guess, transposed=transposed)
        if x is None:
            raise EstimationError(
                "The likelihood's derivatives cannot be computed accurately, since the model mixes too slowly for its "
                "size. Use fewer states, or a lower discount."
            )
        return x


class Eliminated(Iterated):
    """All the Newton steps of a solve are one call of a kernel, whose last factors then serve the linear solves."""

    def __init__(self, mdp: MDP, rule: Logit, threads: int | None, factors: Factors) -> None:
        super().__init__(mdp, rule, threads)
        self._factors, self._first_pair = factors, as_unsigned(mdp.first_pair)
        self._ends, self._step = bool(mdp.terminal.any()), np.empty(mdp.n_states)

    def solve(self, reward: Floats) -> None:
        mdp = self._mdp
        pairs = Pairs(self._first_pair, frozen(reward), mdp.terminal_reward, mdp.discount)
        vectors = self.source, self.value, self.policy, self._step
        if not _newton(self._rule, pairs, mdp.rows, self._ends, self._factors, *vectors):
            super().solve(reward)

    def follow(self, policy: Floats) -> None:
        factorize(self._factors, self._first_pair, self._mdp.rows, self._mdp.discount, policy)

    def linear(self, rhs: Floats, guess: Floats, *, transposed: bool = False) -> Floats:
        x = rhs.copy()
        (substitute_transposed if transposed else substitute)(self._factors, x)
        return x


def fixed_point(mdp: MDP, rule: Logit, threads: int | None) -> Iterated:
    factors = sparse_factors(mdp)
    return Iterated(mdp, rule, threads) if factors is None else Eliminated(mdp, rule, threads, factors)


@kernel
def _newton(
    rule: Logit,
    pairs: Pairs,
    rows: Rows,
    ends: bool,
    factors: Factors,
    v: Floats,
    value: Floats,
    policy: Floats,
    step: Floats,
) -> bool:
    """Whether it converged. Unless the process `ends`, v is kept relative to state 0, which saves its digits."""
    first_pair, reward, terminal_reward, discount = pairs
    settled = False
    for _ in range(_NEWTON_STEPS):
        q_factors(0, len(policy), reward, discount, rows, None, v, policy)
        apply_rule(0, len(v), rule, first_pair, terminal_reward, v, policy, value)
        factorize(factors, first_pair, rows, discount, policy)
        if settled:
            return True
        constant = 0.0 if ends else value[0] - v[0]
        for state in range(len(v)):
            step[state] = value[state] - v[state] - constant
        substitute(factors, step)
        constant = 0.0 if ends else step[0]
        settled = True
        for state in range(len(v)):
            v[state] += step[state] - constant
            scale = rule.temperature * (rule.temperature + abs(v[state]))  # large values round more
            settled &= (step[state] - constant) ** 2 <= _LAST_STEP**2 * scale
    return False
