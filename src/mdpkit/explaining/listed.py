"""Rules for a stored model: fitted to exact Q-factors, and evaluated exactly."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mdpkit.criteria.criterion import Criterion
from mdpkit.errors import ModelError, NoValueError
from mdpkit.exact.evaluate import evaluate
from mdpkit.explaining.evidence import Evidence, ranking_of
from mdpkit.explaining.explanation import Explanation, Loss
from mdpkit.explaining.fitting import exact_tree, small_tree
from mdpkit.explaining.rules import Rules
from mdpkit.explaining.tree import Tree, terms_of
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.model.terms import LARGEST_PAYOFF, signed
from mdpkit.policy.table import TablePolicy, pairs_of
from mdpkit.results.solution import Evaluation
from mdpkit.runtime.jit import Floats, Ints
from mdpkit.simulation import episodes
from mdpkit.simulation.running import Batch, steps_made, stored_start
from mdpkit.simulation.shares import shares_under
from mdpkit.simulation.visits import stationary_distribution

ROUNDS = 3
"""Of fitting. Each also weighs the states that the earlier rules visit. Only quality and speed rest on it."""

_TIE = 1e-12  # of the largest Q-factor, for rounding; what counts as exact rests on it
# Many exact rules give way to a few, if over this share of them are all but never used, as at a truncated grid's edge.
_CLUTTER, _UNUSED = 0.25, 1e-6
_SHARES_ERROR = 1e-8  # in all, of `stationary_distribution`
# Only the weights of the fit, and the shares that are shown, rest on these.
_MOST_SOLVED = 20_000  # states, beyond which visits are simulated
_STEPS, _LONGEST_RUN = 400_000, 4000


class _Fitted(NamedTuple):
    tree: Tree
    pairs: Ints
    visits: Floats
    found: Loss
    exact: bool


def explained(
    reference: Evaluation, model: Model | MDP, most_exact: int, most: int, seed: int, longest: int = _LONGEST_RUN
) -> Explanation:
    """`reference` holds the policy's own values. `longest` limits the steps of a simulated run."""
    mdp, criterion = reference.mdp.stored(), reference.judged_by
    start = np.full(mdp.n_states, 1 / mdp.n_states) if mdp.start is None else mdp.start
    acting, chosen = _chosen(reference, mdp)
    visits_under = functools.partial(_visits, mdp, criterion, start, seed=seed, longest=longest)
    visits = visits_under(chosen)
    evidence = _evidence(reference, mdp, acting, chosen, visits)

    def fitted(evidence: Evidence) -> _Fitted:
        tree = _exact_tree(evidence, visits, most_exact, most)
        exact = tree is not None and reference.table.probability is None
        tree, own_visits = _small_tree(evidence, visits, most, visits_under) if tree is None else (tree, visits)
        pairs = evidence.taken_by(tree)
        if exact and np.array_equal(pairs, chosen):
            return _Fitted(tree, pairs, own_visits, _loss(reference, reference, start), exact=True)
        found = _evaluated(reference, mdp, _table(mdp, pairs), start)
        return _Fitted(tree, pairs, own_visits, found, exact and max(found.loss, found.worst or 0) <= found.margin)

    best = fitted(evidence)
    takes_ties = ((best.pairs != chosen) & (evidence.regret(best.pairs, acting) == 0)).any()
    if criterion.name == "total" and takes_ties and not best.exact:
        # Without a discount, waiting has the Q-factor of going on, though rules that always wait never arrive.
        strict = fitted(dataclasses.replace(evidence, tie_regret=evidence.payoff))
        best = strict if strict.exact or strict.found.loss < best.found.loss else best
    fields = terms_of(evidence.named_columns)[: len(evidence.columns)]
    rules = Rules(best.tree, evidence.ranking, fields, model, listable=True)
    return Explanation(rules, criterion, evidence, best.visits, best.found, exact=best.exact)


def _exact_tree(evidence: Evidence, visits: Floats, most_exact: int, most: int) -> Tree | None:
    tree = exact_tree(evidence, visits, most_exact)
    if tree is None or len(tree) <= most:
        return tree
    unused = sum(visits[rows].sum() < _UNUSED for _, rows in tree.sorted_out(evidence.columns, evidence.acting))
    return None if unused > _CLUTTER * len(tree) else tree


def _small_tree(
    evidence: Evidence, weights: Floats, most: int, visits_under: Callable[[Ints], Floats]
) -> tuple[Tree, Floats]:
    """The best of a few rounds, and its own visits."""
    tried: list[tuple[float, Tree, Floats]] = []
    for _ in range(ROUNDS):
        tree = small_tree(evidence, weights, most)
        if any(tree == earlier for _, earlier, _ in tried):
            break
        pairs = evidence.taken_by(tree)
        visits = visits_under(pairs)
        # The regret along the rules' own visits is their loss.
        tried.append((float(visits[evidence.acting] @ evidence.regret(pairs, evidence.acting)), tree, visits))
        weights = weights + visits
    return min(tried, key=lambda own: own[0])[1:]


def _chosen(reference: Evaluation, mdp: MDP) -> tuple[Ints, Ints]:
    """The states that are not terminal, and the policy's likeliest pair in each."""
    acting, table = np.flatnonzero(~mdp.terminal), reference.table
    if not len(acting):
        raise ModelError("Every state is terminal, so the policy has no action to explain.")
    table = table if table.states is mdp.state_labels else table.fitted_to(mdp)
    return acting, pairs_of(mdp, acting, table.actions, table.likeliest[acting])


def _evidence(reference: Evaluation, mdp: MDP, acting: Ints, pairs: Ints, visits: Floats) -> Evidence:
    chosen = np.zeros(mdp.n_states, np.int64)
    chosen[acting] = pairs
    payoff = float(visits[acting] @ np.abs(mdp.reward[pairs])) * (mdp.clock.amount if mdp.clock else 1.0)
    with np.errstate(invalid="ignore"):
        q = reference.q_in(mdp)
    if not np.isfinite(q.sum()):
        q = np.nan_to_num(q, posinf=LARGEST_PAYOFF, neginf=-LARGEST_PAYOFF)
    sizes = np.abs(q[pairs])
    tie = _TIE * sizes.max(where=sizes < LARGEST_PAYOFF, initial=0)
    ranking = ranking_of(mdp.action_labels, mdp.action_code[pairs], mdp.action_code)
    options = mdp.state_labels, mdp.first_pair, mdp.action_labels, mdp.action_code, ranking
    return Evidence(*options, chosen, q, tie, payoff or tie)


def _table(mdp: MDP, pairs: Ints) -> TablePolicy:
    return TablePolicy.of_codes(mdp, mdp.action_labels, mdp.action_code[pairs])


def _visits(mdp: MDP, criterion: Criterion, start: Floats, pairs: Ints, seed: int, longest: int) -> Floats:
    """The share of each state, when these pairs are taken."""
    if mdp.n_states <= _MOST_SOLVED:
        with contextlib.suppress(ModelError):  # simulation will do for weights
            return shares_under(mdp, _table(mdp, pairs), criterion, start)[0]
    discount = criterion.applied(mdp).discount
    steps = min(criterion.run_length(discount) // 2 + 1, longest)
    batch = Batch(episodes.Setting(seed, steps, 0, discount), np.zeros(_STEPS // steps, np.int64), traced=True)
    runs, trace = stored_start(start, batch)
    policy = Rows.of(offsets(~mdp.terminal), pairs, np.ones(len(pairs)))
    episodes.stored_runs(0, len(batch.spent), steps, batch.setting, runs, trace, policy, mdp.rows, mdp.reward)
    made, columns = steps_made(batch, runs)
    visits = np.bincount(trace.state[made, 0], (discount ** np.arange(steps))[columns["step"]], mdp.n_states)
    shares: Floats = visits / (visits.sum() or 1)
    return shares


def _evaluated(reference: Evaluation, mdp: MDP, table: TablePolicy, start: Floats) -> Loss:
    try:
        return _loss(reference, evaluate(mdp, table, criterion=reference.criterion), start)  # type: ignore[arg-type]
    except NoValueError:
        if reference.criterion != "average":
            return Loss(signed(-math.inf, mdp.sense), math.inf, 0.0, math.inf, "evaluated exactly")
    # The rules' average depends on where they start.
    score = float(stationary_distribution(mdp, table, start=start, pairs=True) @ mdp.payoffs)
    margin = reference.error_bound + _SHARES_ERROR * mdp.largest_reward
    return Loss(score, signed(reference.gain - score, mdp.sense), margin, None, "evaluated exactly")


def _loss(reference: Evaluation, own: Evaluation, start: Floats) -> Loss:
    differs = reference.value != own.value  # two infinite values are the same
    lost = signed(np.subtract(reference.value, own.value, out=np.zeros(len(start)), where=differs), own.sense)
    possible = start > 0
    score, loss = (float(start[possible] @ figures[possible]) for figures in (own.value, lost))
    margin = 0.0 if own is reference else reference.error_bound + own.error_bound
    if abs(loss) <= margin:  # its sign would be that of the solve's error
        loss, margin = 0.0, margin + abs(loss)
    return Loss(score, loss, margin, None if own.criterion == "average" else float(lost.max()), "evaluated exactly")
