"""A policy as a table over a list of states."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from mdpkit.compiler.deferred import Deferred
from mdpkit.compiler.primitives import locate, read
from mdpkit.compiler.runner import Runner
from mdpkit.errors import ModelError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import Labels, joined_columns, label_array, listing, plain
from mdpkit.model.lattice import encode_objects
from mdpkit.model.matching import same_labels
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, as_floats, entries_of, offsets, pick
from mdpkit.model.terms import SUM_TOLERANCE, without_rounding_below_zero
from mdpkit.model.timeline import common_actions, places
from mdpkit.policy.base import InLoop, Policy
from mdpkit.runtime.jit import Array, Floats, Ints, signed_int


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TablePolicy(Policy):
    """State i takes the action `actions[code[k]]` with `probability[k]`, for k from `first[i]` up to `first[i + 1]`."""

    states: Labels
    first: Ints
    actions: Labels
    code: Ints
    probability: Floats | None = None
    """None if the policy does not randomise."""

    @classmethod
    def of_codes(cls, mdp: Enumerated, actions: Labels, codes: Ints) -> Self:
        """From a position among `actions` for each state that is not terminal."""
        return cls(mdp.state_labels, offsets(~mdp.terminal), actions, codes)

    @classmethod
    def of_rows(cls, mdp: MDP, rows: Rows) -> Self:
        """The reverse of `rows_in`."""
        probability = rows.probability if len(rows.successor) > np.count_nonzero(~mdp.terminal) else None
        return cls(mdp.state_labels, rows.first, mdp.action_labels, mdp.action_code[rows.successor], probability)

    @classmethod
    def of_answers(cls, mdp: MDP, answer: Callable[[Any], Any]) -> Self:
        """From what a function of the state answers: an action, {action: probability}, or a row of probabilities."""
        states = zip(mdp.state_labels.listed(np.arange(mdp.n_states)), mdp.terminal.tolist(), strict=True)
        return cls.of_list(mdp, [None if ends else answer(state) for state, ends in states])

    @classmethod
    def of_list(cls, mdp: MDP, answers: Sequence[Any]) -> Self:
        """From such an answer for each state."""
        choices = list(answers)
        for state, answer in enumerate(answers):
            if isinstance(answer, list | np.ndarray) and np.ndim(answer) == 1 and are_probabilities(mdp, answer):
                actions = mdp.action_labels.listed(probability_columns(mdp, (mdp.n_states, len(answer))))
                choices[state] = dict(zip(actions, answer, strict=True))
        return cls.of_choices(mdp.state_labels, mdp.terminal, choices)

    @classmethod
    def of_choices(cls, states: Labels, idle: Array, choices: Sequence[Any]) -> Self:
        """From an action, or {action: probability}, for each state. Those of the `idle` states are ignored."""
        mixes = [
            {} if ignored else choice if isinstance(choice, Mapping) else {plain(choice): 1.0}
            for choice, ignored in zip(choices, idle.tolist(), strict=True)
        ]
        state = np.repeat(np.arange(len(mixes)), [len(mix) for mix in mixes])
        probability = as_floats([p for mix in mixes for p in mix.values()], "The policy's probabilities")
        actions, code = encode_objects("action", [plain(action) for mix in mixes for action in mix], exact=False)
        return cls.checked(states, idle, state, actions, code, probability)

    @classmethod
    def checked(cls, states: Labels, idle: Array, state: Ints, actions: Labels, code: Ints, chance: Floats) -> Self:
        """From triples of state, action code and probability, in order of state."""
        chance = np.where(idle[state], 0.0, without_rounding_below_zero(chance))
        if (bad := np.flatnonzero(~(chance >= 0))).size:
            raise ModelError(
                f"In state {states[state[bad[0]]]!r}, the policy gives action {actions[code[bad[0]]]!r} "
                f"the probability {chance[bad[0]]}. Give a number from 0 to 1."
            )
        total = np.bincount(state, chance, len(states))
        if (bad := np.flatnonzero(~(np.abs(total - 1) < SUM_TOLERANCE) & ~idle)).size:
            raise ModelError(
                f"In state {states[bad[0]]!r}, the policy's probabilities sum to {total[bad[0]]:.10g}. "
                "Make them sum to 1."
            )
        taken = chance > 0
        counts = np.bincount(state[taken], minlength=len(states))
        probability = chance[taken] / total[state[taken]] if counts.max(initial=0) > 1 else None
        return cls(states, offsets(counts), actions, code[taken], probability)

    @classmethod
    def joined(cls, states: Labels, tables: Sequence["TablePolicy"]) -> Self:
        """Over the states of each table in turn, which get new labels."""
        actions, codes = common_actions([table.actions for table in tables], [table.code for table in tables])
        first = offsets(np.concatenate([np.diff(table.first).astype(np.int64) for table in tables]))
        probability = None
        if any(table.probability is not None for table in tables):
            chances = [np.ones(len(own.code)) if own.probability is None else own.probability for own in tables]
            probability = np.concatenate(chances)
        return cls(states, first, actions, np.concatenate(codes).astype(np.int64), probability)

    def action(self, state: Any) -> Any:
        return blended([(share, self._choice(position)) for share, position in self.states.around(state)])

    def _choice(self, position: int) -> Any:
        own = slice(*self.first[position : position + 2])
        if own.start == own.stop:
            return None
        if self.probability is None:
            return self.actions[self.code[own.start]]
        mix = zip(self.actions.listed(self.code[own]), self.probability[own].tolist(), strict=True)
        return {action: chance for action, chance in mix if chance}

    @cached_property
    def acting(self) -> Array:
        """Whether each state has an action."""
        acting: Array = self.first[1:] > self.first[:-1]
        return acting

    @cached_property
    def likeliest(self) -> Ints:
        """The code of each state's likeliest action, or -1 if it has none."""
        codes = np.full(len(self.states), -1)
        if self.probability is None:
            codes[self.acting] = self.code
        else:
            state = np.repeat(np.arange(len(self.states)), np.diff(self.first).astype(np.int64))
            codes[self.acting] = self.code[np.lexsort((-self.probability, state))[self.first[:-1][self.acting]]]
        return codes

    def as_array(self) -> Array:
        """`action` of each state. In place of None there is -1, if the actions are integers other than -1."""
        n = len(self.states)
        if self.probability is not None:
            return np.fromiter(map(self._choice, range(n)), object, n)
        actions = self.actions.take(self.code)
        if len(actions) == n:
            return actions
        numbered = actions.dtype.kind in "iu" and (actions.ndim == 2 or -1 not in self.actions)
        spread = np.full((n, *actions.shape[1:]), -1 if numbered else None)
        spread[self.acting] = actions
        return spread

    def columns(self, states: Ints) -> tuple[Ints, dict[str, Array]]:
        """The state of each row, and the columns, of a table with a row for each action that these states may take.

        A state without an action has one row, with None.
        """
        if self.probability is None:
            return states, action_columns(self.actions, self.likeliest[states])
        entries, owner = entries_of(self.first, states)
        taken, idle = self.probability[entries] > 0, np.flatnonzero(~self.acting[states])
        order = np.argsort(np.r_[owner[taken], idle], kind="stable")
        code = np.r_[self.code[entries[taken]], np.full(len(idle), -1)][order]
        chance = np.r_[self.probability[entries[taken]], np.ones(len(idle))][order]
        columns = joined_columns(action_columns(self.actions, code), {"probability": chance})
        return states[np.r_[owner[taken], idle][order]], columns

    def rows_in(self, mdp: MDP) -> Rows:
        """A row per state of the model, whose "successors" are the pairs taken there. A terminal state's is empty."""
        table = self.fitted_to(mdp)
        state = np.repeat(np.arange(mdp.n_states), np.diff(table.first))
        chance = np.ones(len(state)) if table.probability is None else table.probability
        return Rows.of(table.first, pairs_of(mdp, state, table.actions, table.code), chance).normalized()

    def fitted_to(self, mdp: Enumerated) -> "TablePolicy":
        """Over the model's states, with just the actions that it may take in those that are not terminal."""
        acting = np.flatnonzero(~mdp.terminal)
        own = acting if same_labels(self.states, mdp.state_labels) else self.states.positions(mdp.states[acting])
        if (lacking := (own < 0) | ~self.acting[own]).any():
            state = mdp.state_labels[acting[lacking.argmax()]]
            raise ModelError(f"The policy has no action for state {state!r}. Give one for each state.")
        entries, owner = entries_of(self.first, own)
        chance = None
        if self.probability is not None:
            taken = self.probability[entries] > 0
            entries, owner, chance = entries[taken], owner[taken], self.probability[entries[taken]]
        first = offsets(np.bincount(acting[owner], minlength=mdp.n_states))
        return TablePolicy(mdp.state_labels, first, self.actions, self.code[entries], chance)

    def within(self, states: Labels) -> "TablePolicy":
        """Over some of its states."""
        return self.part(states, places(states, self.states))

    def part(self, states: Labels, own: Ints | slice) -> "TablePolicy":
        """Over those at some positions, which get new labels."""
        if isinstance(own, slice) and own == slice(None):
            return TablePolicy(states, self.first, self.actions, self.code, self.probability)
        positions = np.arange(len(self.states))[own]
        entries, owner = entries_of(self.first, positions)
        probability = None if self.probability is None else self.probability[entries]
        first = offsets(np.bincount(owner, minlength=len(states)))
        return TablePolicy(states, first, self.actions, self.code[entries], probability)

    def table_over(self, mdp: MDP) -> Self:
        return self

    def possible_actions(self, state: Any) -> list[Any]:
        if state not in self.states or self.action(state) is None:
            raise ModelError(
                f"The policy has no action for state {state!r}, which a run reached. "
                "Give one, or use a function of the state."
            )
        return super().possible_actions(state)

    def in_loop(self, runner: Runner) -> InLoop:
        probability = np.ones(len(self.code)) if self.probability is None else self.probability.copy()
        actions = runner.column("action", self.actions, self.code)
        table = runner.index(self.states), self.first.astype(np.int64), probability, actions
        return runner.own(_look_up), (*table, runner.dynamics.like_action)

    def user_functions(self) -> list[Callable[..., Any]]:
        return []


def blended(choices: list[tuple[float, Any]]) -> Any:
    """The choice in a state between the points of a grid, from the share and the choice of each point around it.

    Real numbers and probabilities are interpolated, and anything else is that of the nearest point.
    """
    nearest = max(choices, key=lambda choice: choice[0])[1]
    acting = [(share, choice) for share, choice in choices if choice is not None]
    if nearest is None or all(choice == nearest for _, choice in acting):
        return nearest
    total = sum(share for share, _ in acting)
    if isinstance(nearest, dict):
        actions = dict.fromkeys(action for _, mix in acting for action in mix)
        return {action: sum(share * mix.get(action, 0.0) for share, mix in acting) / total for action in actions}
    if isinstance(nearest, float) and all(isinstance(choice, float | int) for _, choice in acting):
        return sum(share * choice for share, choice in acting) / total
    return nearest


def _look_up(
    state: Any, uniform: float, index: Any, first: Ints, probability: Floats, actions: Array, like: Any
) -> Any:
    i = locate(index, state)
    if i < 0 or first[i] == first[i + 1]:
        raise ValueError("no action")
    entry = first[i] if first[i + 1] - first[i] == 1 else signed_int(pick(first, probability, i, uniform))
    return read(actions, entry, like)


def action_columns(actions: Labels, codes: Ints) -> dict[str, Array]:
    """As columns of a table, with None for a code of -1."""
    acting = codes >= 0
    columns = actions.columns(codes[acting])
    if not acting.all():
        for name, column in columns.items():
            columns[name] = np.full(len(codes), None)
            columns[name][acting] = column
    return columns


def are_probabilities(mdp: MDP, rows: Any) -> bool:
    """Whether rows of numbers are the probabilities of actions, and not actions that are tuples."""
    actions = some_actions(mdp)
    return np.asarray(rows).dtype.kind == "f" or not (len(actions) and isinstance(actions[0], tuple))


def some_actions(mdp: MDP | Deferred) -> Labels:
    """Enough to show what they look like."""
    return mdp.example_actions if isinstance(mdp, Deferred) else mdp.action_labels


def probability_columns(mdp: MDP, shape: tuple[int, ...]) -> Ints:
    """The action code of each column of an (S, A) array of probabilities."""
    if (codes := mdp.action_columns(shape)) is None:
        raise ModelError(
            f"The policy has shape {shape}. Give a probability per state and action, "
            f"{(mdp.n_states, len(np.unique(mdp.action_code)))}, or an action per state."
        )
    return codes


def pairs_of(mdp: MDP, state: Ints, actions: Labels, code: Ints) -> Ints:
    """The model's pair for each of some states and the action `actions[code]`. An infeasible one is refused."""
    own = code
    if actions is not mdp.action_labels:
        used, which = np.unique(code, return_inverse=True)
        own = mdp.action_labels.positions(label_array(actions.flat(used)))[which]
    pairs, last = mdp.first_pair[state].astype(np.int64), mdp.first_pair[state + 1] - 1
    while (pairs < last).any():  # bisect each state's own pairs, and so read few of them
        middle = (pairs + last) // 2
        beyond = (mdp.action_code[middle] < own) & (pairs < last)
        pairs, last = np.where(beyond, middle + 1, pairs), np.where(beyond, last, middle)
    if (bad := np.flatnonzero(mdp.action_code[pairs] != own)).size:
        where = state[bad[0]]
        choices = mdp.action_labels.listed(mdp.action_code[slice(*mdp.first_pair[where : where + 2])])
        raise infeasible(mdp.state_labels[where], actions[code[bad[0]]], choices)
    return pairs


def infeasible(state: Any, action: Any, feasible: Sequence[Any]) -> ModelError:
    return ModelError(
        f"The policy takes action {action!r} in state {state!r}, where it is not feasible. "
        f"Choose from {listing(feasible)}."
    )
