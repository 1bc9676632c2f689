"""The Bellman operator of an `MDP` in this process's memory."""

from functools import cache, partial

import numpy as np

from mdpkit.bellman.certificate import Certificate, certify
from mdpkit.bellman.operator import Backup, LazyPolicy, Notes
from mdpkit.bellman.rules.rule import Rule, apply_rule
from mdpkit.bellman.storage.host import HostOperator, has_few_actions
from mdpkit.bellman.storage.stored import pruning
from mdpkit.bellman.storage.stored.backups import PlainBackups, q_factors
from mdpkit.bellman.storage.stored.chain import StoredChain
from mdpkit.bellman.storage.stored.enhanced import StoppingSweeps
from mdpkit.bellman.storage.stored.expectation import rounding_of, sum_mode_of
from mdpkit.bellman.storage.stored.gauss_seidel import Terms, gauss_seidel
from mdpkit.bellman.storage.stored.ordering import Orderings
from mdpkit.bellman.storage.stored.rebuilt import MixedChain
from mdpkit.bellman.storage.stored.sharing import shared_backups
from mdpkit.bellman.vectors import ranges_of
from mdpkit.model.mdp import MDP
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Floats, as_unsigned
from mdpkit.runtime.memory import empty
from mdpkit.runtime.threads import Blocks


class _OnRows(HostOperator):
    def __init__(self, mdp: MDP, threads: int | None, notes: Notes | None, leading: int) -> None:
        super().__init__(mdp, threads, notes, leading)
        self._mdp, self._threads = mdp, threads
        self.gauss_seidel_pays = has_few_actions(mdp)
        self._orderings = Orderings(mdp, threads, self.notes, leading)
        self._set_sum_mode(compensated=False)

    def sharpen(self) -> None:
        self._set_sum_mode(compensated=True)

    def _set_sum_mode(self, *, compensated: bool) -> None:
        self._sum_mode = sum_mode_of(self._mdp, compensated=compensated)
        self._rounding = rounding_of(self._mdp, self._sum_mode)


class StoredOperator(_OnRows):
    """With the maximum, for which it takes repeated rows once, or else skips the actions that cannot be best."""

    def __init__(self, mdp: MDP, threads: int | None, notes: Notes | None = None, leading: int = 0) -> None:
        super().__init__(mdp, threads, notes, leading)
        shared = shared_backups(mdp, threads)
        work = shared.work if shared else mdp.n_transitions + mdp.n_pairs
        self._chain = cache(partial(StoredChain, mdp, self.space, threads, self._orderings, work))
        self._backups: PlainBackups
        if shared:
            self._backups = shared
        elif pruning.pays(mdp):
            self._backups = pruning.PrunedBackups(mdp, threads, self._chain, self._rounding)
        else:
            self._backups = PlainBackups(mdp, threads)

    def backup(self, v: Floats, times: int = 1) -> Backup:
        times = self._backups.repeats(times)
        v = v if times == 1 else v.copy()
        out, policy = empty(len(v)), empty(len(v), np.int32)
        change, extent = ranges_of(self._backups.run(self._sum_mode, times, v, out, policy))
        backup = Backup(v, out, policy, change, extent, self._rounding, times)
        self._backups.record(backup)
        return backup

    def gauss_seidel(self, v: Floats, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Floats:
        seeds = np.ones(len(v), bool) if threshold is None else self._chain().changed
        inertia = self.discount - self._chain().discount
        terms = Terms(self.discount, float(bonus), inertia, threshold or 0.0)
        return gauss_seidel(self._mdp, self._orderings.current(v), self.shifted(v, shift), seeds, terms)

    def chain(self) -> StoredChain:
        return self._chain()

    def stopping(self) -> StoppingSweeps:
        return StoppingSweeps(self._mdp, self._threads)

    def whole_model(self) -> MDP:
        return self._mdp


class StoredRuleOperator(_OnRows):
    """With any other backup rule. Its policies are a probability for each pair."""

    def __init__(self, mdp: MDP, rule: Rule, threads: int | None, leading: int = 0, notes: Notes | None = None) -> None:
        super().__init__(mdp, threads, notes, leading)
        self._rule = rule
        self._chain = MixedChain(mdp, self.space, threads, self.notes, leading)
        self._rule_scale = rule.rounding_scale(int(np.diff(mdp.first_pair).max()))

    def backup(self, v: Floats, times: int = 1) -> Backup:
        mdp, out, q = self._mdp, empty(len(v)), empty(self._mdp.n_pairs)
        Blocks(mdp.n_pairs, mdp.n_transitions, self._threads, mdp.rows.row_at).run(
            q_factors, mdp.reward, mdp.discount, mdp.rows, self._sum_mode, v, q
        )
        tallies = Blocks(mdp.n_states, mdp.n_transitions, self._threads, mdp.state_at).run(
            apply_rule, self._rule, as_unsigned(mdp.first_pair), mdp.terminal_reward, v, q, out
        )
        return Backup(v, out, q, *ranges_of(tallies), self._rounding._replace(rule_scale=self._rule_scale))

    def to_policy(self, policy: Floats) -> LazyPolicy:
        mdp = self._mdp
        return partial(TablePolicy, mdp.state_labels, mdp.first_pair, mdp.action_labels, mdp.action_code, policy)

    def gauss_seidel(self, v: Floats, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Floats:
        assert bonus == 0
        v = self.shifted(v, shift)
        seeds = np.ones(len(v), bool) if threshold is None else self._chain.changed
        if not seeds.any():
            return v
        terms = Terms(self.discount, 0.0, 0.0, threshold or 0.0)
        return gauss_seidel(self._mdp, self._orderings.current(v), v, seeds, terms, self._rule)

    def chain(self) -> MixedChain:
        return self._chain


def certificate_of(mdp: MDP, v: Floats) -> Certificate:
    """Bounds on the optimal discounted value from one backup of any vector, which is in the solvers' sign."""
    operator = StoredOperator(mdp, None)
    return certify(operator.backup(v), operator.discount, operator.has_terminals)
