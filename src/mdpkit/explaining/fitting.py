"""Grow a tree that takes a policy's actions exactly, or one that loses little."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mdpkit.explaining.evidence import Evidence
from mdpkit.explaining.tree import Choice, Term, Test, Tree, round_limit, split, terms_of
from mdpkit.model.labels import Labels
from mdpkit.runtime.jit import Array, Floats, Ints

# Only the quality of the rules, and speed, rest on these. The loss of any rules is measured afterwards.
_SAMPLE = 3000  # states that a tree is fitted to
_MOST_ACTIONS, _MOST_LEVELS, _LEVELS_PER_TERM = 48, 32, 12  # the choices that a leaf has
_MOST_NAMES = 12  # in one test
_MOST_REGIMES = 12  # values of a field, for each of which separate thresholds are tried
_CHECKS, _ADDED = 12, 500  # of exact rules on all states, and the states that each adds to the sample
_PLAINER = 0.02  # of a test's gain, that a sum or a difference of fields must add
_LEAST_GAIN = 0.01  # of a rule, as a share of the regret that is left
_NEGLIGIBLE, _TIE_BREAK = 2e-5, 1e-9  # regrets, relative to a typical payoff
_MORE_IF_FEASIBLE = 3  # rules that are worth adding, so that each one's action is always feasible
_REFINEMENTS = 2

Cost = Callable[[Evidence, Floats, Ints], Array]
"""Of wanting some actions in some rows."""

Impurity = Callable[[Floats, Floats], Floats]
"""Of groups of states, from the least cost of one choice for them all, and their weight."""


def _cost(cost: Floats, weight: Floats) -> Floats:
    return cost


def _concave(cost: Floats, weight: Floats) -> Floats:
    """It favours a pure branch, and so tests at the places where the action changes."""
    impurity: Floats = np.sqrt(cost.clip(0) * weight.clip(0))
    return impurity


class _Split(NamedTuple):
    impurity: float
    test: Test


def exact_tree(evidence: Evidence, visits: Floats, most: int) -> Tree | None:
    """One without regret in any state, if one with so few leaves is found."""
    if (tree := _exact_tree(evidence, visits, most, _is_wrong)) is None:
        return None
    if not evidence.replaced(evidence.wanted_by(tree), evidence.acting).any():
        return tree
    literal = _exact_tree(evidence, visits, min(len(tree) + _MORE_IF_FEASIBLE, most), _is_wrong_or_infeasible)
    return tree if literal is None else literal


def _regret(evidence: Evidence, wanted: Floats, rows: Ints) -> Floats:
    """Of rules that want these actions. Of two with the same, the one whose action is feasible is a little better."""
    regret = evidence.regret(evidence.nearest(wanted, rows), rows)
    return regret + _TIE_BREAK * evidence.payoff * evidence.replaced(wanted, rows)


def _is_wrong(evidence: Evidence, wanted: Floats, rows: Ints) -> Array:
    """An order below 0 counts too, so that ordering nothing is a rule of its own."""
    beyond = (wanted < evidence.number.min()) | (wanted > evidence.number.max())
    wrong: Array = (evidence.regret(evidence.nearest(wanted, rows), rows) > 0) | beyond
    return wrong


def _is_wrong_or_infeasible(evidence: Evidence, wanted: Floats, rows: Ints) -> Array:
    wrong: Array = _is_wrong(evidence, wanted, rows) | evidence.replaced(wanted, rows)
    return wrong


def _exact_tree(evidence: Evidence, visits: Floats, most: int, is_wrong: Cost) -> Tree | None:
    """It is fitted to a sample, which its mistakes then join."""
    acting = evidence.acting
    rows = np.union1d(_drawn(visits, acting)[0], _spread(acting, _SAMPLE // 2))
    for _ in range(_CHECKS):
        fit = _Fit(evidence, rows, np.ones(len(rows)), is_wrong)
        trees = [fit.grown(most, _concave, first) for first in fit.plain_terms()]
        if not (trees := [tree for tree in trees if fit.cost_of(tree, fit.all).sum() == 0]):
            return None
        tree = min(trees, key=len)
        wrong = acting[is_wrong(evidence, evidence.wanted_by(tree), acting)]
        if not len(wrong):
            return tree
        rows = np.union1d(rows, _spread(wrong, _ADDED))
    return None


def small_tree(evidence: Evidence, visits: Floats, most: int) -> Tree:
    """One with little regret, weighted by the visits."""
    fit = _Fit(evidence, *_drawn(visits, evidence.acting), _regret)
    trees = [fit.polished(fit.grown(2 * most, impurity), most) for impurity in (_cost, _concave)]
    return min(trees, key=lambda tree: fit.cost_of(tree, fit.all).sum() * (1 + _LEAST_GAIN) ** len(tree))


def _spread(rows: Ints, count: int) -> Ints:
    return rows if len(rows) <= count else rows[np.linspace(0, len(rows) - 1, count).astype(np.int64)]


def _drawn(visits: Floats, acting: Ints) -> tuple[Ints, Floats]:
    """Some rows, with weights that stand for the visits of all."""
    rows = acting[visits[acting] > 0]
    if not len(rows):
        rows = _spread(acting, _SAMPLE)
        return rows, np.ones(len(rows))
    if len(rows) <= _SAMPLE:
        return rows, visits[rows]
    # Drawn by the root of their visits, rare states are in the sample, and may show a large regret.
    chance = np.sqrt(visits[rows])
    drawn, counts = np.unique(
        chance.cumsum().searchsorted(np.arange(0.5, _SAMPLE) / _SAMPLE * chance.sum()), return_counts=True
    )
    return rows[drawn], counts * chance[drawn]


class _Fit:
    """A sample, with the cost of each choice in each of its states."""

    def __init__(self, evidence: Evidence, rows: Ints, weight: Floats, cost: Cost) -> None:
        self.all, self._weight = np.arange(len(rows)), weight
        self._columns = [column[rows] for column in evidence.columns]
        terms = terms_of(evidence.named_columns)
        self._levels = {term: Labels.encode("state", term.of(self._columns)) for term in terms}
        self._choices = list(self._worth_trying(evidence, evidence.code[evidence.chosen[rows]]))
        self._costs = np.empty((len(rows), len(self._choices)))
        for i, choice in enumerate(self._choices):
            self._costs[:, i] = weight * cost(evidence, evidence.wanted(choice, rows), rows)
        self._negligible = _NEGLIGIBLE * evidence.payoff * weight.sum()

    def _worth_trying(self, evidence: Evidence, taken: Ints) -> Iterator[Choice]:
        """The actions that are taken most; and the levels that are most often ordered up to, or the like."""
        support = np.bincount(taken, self._weight)
        used = np.argsort(-support, kind="stable")[: min(np.count_nonzero(support), _MOST_ACTIONS)]
        yield from map(Choice, evidence.actions.listed(used))
        if not evidence.ranking.numeric or len(used) < 3:
            return
        actions, found = evidence.actions.take(taken), []
        for term in (term for term in self._levels if term.kind != "O" and min(term.signs) > 0):
            for sign in (-1, 1):
                offsets = actions - sign * term.of(self._columns)
                if offsets.dtype.kind == "f":
                    offsets = offsets.round(9 - int(np.log10(np.abs(offsets).max() or 1)))
                levels, level = np.unique(offsets, return_inverse=True)
                variety = np.bincount(np.unique(level * len(support) + taken) // len(support))
                weight = np.bincount(level, self._weight) * (variety > 2)
                best = np.argsort(-weight, kind="stable")[: min(np.count_nonzero(weight), _LEVELS_PER_TERM)]
                found += [(weight[i] * (1 - 1 / variety[i]), Choice(levels[i].item(), sign, term)) for i in best]
        yield from (choice for _, choice in sorted(found, key=lambda own: -own[0])[:_MOST_LEVELS])

    def plain_terms(self) -> list[list[Term]]:
        """What to test first, for rules that read well: a field with few values; any field; or anything."""
        fields = [term for term in self._levels if len(term.fields) == 1]
        few = [term for term in fields if 1 < len(self._levels[term][0]) <= _MOST_REGIMES]
        regimes = [[term] for term in few] if len(fields) == 2 else []
        return [*regimes, fields, *([[]] if len(fields) < len(self._levels) else [])]

    def _leaf(self, rows: Ints) -> Tree:
        return Tree(self._choices[self._costs[rows].sum(axis=0).argmin()])

    def cost_of(self, tree: Tree, rows: Ints) -> Floats:
        cost = np.zeros(len(self.all))
        for choice, own in tree.sorted_out(self._columns, rows):
            cost[own] = self._costs[own, self._choices.index(choice)]
        return cost[rows]

    def grown(self, most: int, impurity: Impurity, first: Sequence[Term] = ()) -> Tree:
        """The leaf that gains most is split next. The terms `first` are tested for as long as they vary."""
        waiting: list[tuple[float, Tree, Test, Ints]] = []

        def leaf(rows: Ints) -> Tree:
            tree, costs = self._leaf(rows), self._costs[rows]
            before = float(impurity(costs.sum(axis=0).min(), self._weight[rows].sum()))
            if before > 0:
                best = self._best_split(rows, costs, costs, impurity, list(first))
                if best := best or self._best_split(rows, costs, costs, impurity, list(self._levels)):
                    waiting.append((before - best.impurity, tree, best.test, rows))
            return tree

        root = leaf(self.all)
        while waiting and len(root) < most:
            waiting.sort(key=lambda entry: entry[0])
            _, tree, test, rows = waiting.pop()
            tree.test, tree.branches = test, tuple(map(leaf, split(test, self._columns, rows)))
        return _without_repeats(root)

    def _best_split(self, rows: Ints, yes: Floats, no: Floats, impurity: Impurity, terms: list[Term]) -> _Split | None:
        """`yes` and `no` hold the costs of the choices that each branch has."""
        whole = float(impurity(min(yes.sum(axis=0).min(), no.sum(axis=0).min()), self._weight[rows].sum()))
        best = None
        for term in terms:
            levels, codes = self._levels[term]
            order = np.argsort(codes[rows], kind="stable")
            present, starts = np.unique(codes[rows][order], return_index=True)
            if len(present) < 2:
                continue
            weight, left = (np.add.reduceat(own[order], starts) for own in (self._weight[rows], yes))
            right = left if no is yes else np.add.reduceat(no[order], starts)
            if term.kind == "O":
                groups = _groups(left.argmin(axis=1), weight)
                sides = (groups @ left, groups @ weight), (~groups @ right, ~groups @ weight)
            else:
                beyond = (own[::-1].cumsum(axis=0)[-2::-1] for own in (right, weight))
                sides = (left.cumsum(axis=0)[:-1], weight.cumsum()[:-1]), (next(beyond), next(beyond))
            scores = sum(impurity(cost.min(axis=1), mass) for cost, mass in sides)
            i = int(np.argmin(scores))
            score = float(np.min(scores))
            handicap = _PLAINER * abs(whole - score) if len(term.fields) > 1 else 0.0
            if best is None or score + handicap < best.impurity:
                if term.kind == "O":
                    limit = tuple(levels.listed(present[groups[i]]))
                else:
                    limit = round_limit(*levels.listed(present[i : i + 2]))
                best = _Split(score, Test(term, limit))
        return best

    def polished(self, tree: Tree, most: int) -> Tree:
        """Cut back to `most` leaves, and to those that pay, with each test the best one given all the others."""
        for _ in range(_REFINEMENTS):
            while tree.branches:
                gain, node, rows = min(self._last_tests(tree, self.all), key=lambda own: own[0])
                if len(tree) <= most and gain > max(self._negligible, _LEAST_GAIN * self.cost_of(tree, self.all).sum()):
                    break
                vars(node).update(vars(self._leaf(rows)))
            tree = _without_repeats(self._refined(tree, self.all))
        return tree

    def _last_tests(self, tree: Tree, rows: Ints) -> Iterator[tuple[float, Tree, Ints]]:
        """The nodes just above two leaves, each with the cost that it saves."""
        if len(tree) == 2:
            yield self._costs[rows].sum(axis=0).min() - self.cost_of(tree, rows).sum(), tree, rows
        elif tree.test:
            for branch, own in zip(tree.branches, split(tree.test, self._columns, rows), strict=True):
                yield from self._last_tests(branch, own)

    def _refined(self, tree: Tree, rows: Ints) -> Tree:
        if tree.test is None:
            return self._leaf(rows)
        yes, no = (self.cost_of(branch, rows)[:, None] for branch in tree.branches)
        best = self._best_split(rows, yes, no, _cost, list(self._levels))
        better = best and best.impurity < (1 - _PLAINER) * self.cost_of(tree, rows).sum()
        test = best.test if best and better else tree.test
        sides = zip(tree.branches, split(test, self._columns, rows), strict=True)
        branches = tuple(self._refined(branch, own) for branch, own in sides if len(own))
        return branches[0] if len(branches) == 1 else Tree(tree.choice, test, branches)


def _groups(favourite: Ints, weight: Floats) -> Floats:
    """Rows that mark some of a field's names: each weighty one alone, and those that favour the same choice."""
    heaviest = np.argsort(-weight, kind="stable")
    members = [heaviest[favourite[heaviest] == own][:_MOST_NAMES] for own in np.unique(favourite)]
    members = [own for own in members if len(own) < len(weight)] + list(heaviest[:_MOST_NAMES, None])
    return np.array([np.isin(np.arange(len(weight)), own) for own in sorted(members, key=len)])


def _without_repeats(tree: Tree) -> Tree:
    """A test whose branches are the same is dropped."""
    if tree.test is None:
        return tree
    yes, no = map(_without_repeats, tree.branches)
    return yes if list(yes.leaves()) == list(no.leaves()) else dataclasses.replace(tree, branches=(yes, no))
