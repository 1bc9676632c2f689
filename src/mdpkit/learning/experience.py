"""Transitions seen so far, as a stored model that can be solved or replayed."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import encode_objects
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.model.terms import Sense, signed
from mdpkit.runtime.jit import Ints

END = -1
"""In place of a next state, where a transition ends the process."""


def bad_payoff(state: Any, action: Any) -> ModelError:
    return ModelError(f"State {state!r}, action {action!r}: the payoff is not finite. Give a finite one.")


class Implied(NamedTuple):
    """The model that some samples imply. It may have one more state at the end, where terminated transitions go."""

    model: MDP
    states: Labels
    pairs: Ints
    """The source's number for each of the model's pairs."""
    positions: Ints
    """The model's for each of the source's states."""


class Experience:
    """States and pairs are numbered as they turn up."""

    def __init__(self, discount: float, sense: Sense) -> None:
        self.discount, self.sense = discount, sense
        self.numbers: dict[Any, int] = {}
        self.states: list[Any] = []
        self.pairs_of: list[range] = []
        self.pairs: list[tuple[int, Any]] = []
        self.outcomes: list[dict[int, int]] = []
        self.counts: list[int] = []
        self.totals: list[float] = []
        self.ended: set[int] = set()
        """States that only terminated transitions have been seen to reach."""
        self.starts: Counter[Any] = Counter()
        """How often each state has begun an episode."""

    def add_state(self, state: Any, actions: Iterable[Any]) -> int:
        number = self.numbers[state] = len(self.states)
        first = len(self.pairs)
        self.pairs += [(number, action) for action in actions]
        new = len(self.pairs) - first
        self.states.append(state)
        self.pairs_of.append(range(first, first + new))
        self.outcomes += [{} for _ in range(new)]
        self.counts += [0] * new
        self.totals += [0.0] * new
        return number

    def record(self, pair: int, following: int, payoff: float) -> None:
        if not math.isfinite(payoff):
            state, action = self.pairs[pair]
            raise bad_payoff(self.states[state], action)
        outcomes = self.outcomes[pair]
        outcomes[following] = outcomes.get(following, 0) + 1
        self.counts[pair] += 1
        self.totals[pair] += payoff

    def unseen(self) -> list[tuple[Any, Any]]:
        pairs = zip(self.pairs, self.counts, strict=True)
        return [(self.states[state], action) for (state, action), n in pairs if not n and state not in self.ended]

    def dead_ends(self) -> list[Any]:
        """States that were reached and have actions, none of them tried."""
        reached = sorted({following for outcomes in self.outcomes for following in outcomes} - self.ended - {END})
        return [
            self.states[s] for s in reached if self.pairs_of[s] and not any(self.counts[k] for k in self.pairs_of[s])
        ]

    def implied(self) -> Implied:
        """A state that has actions, none of them tried, is given the worst value that the payoffs seen allow."""
        states, position = encode_objects("state", self.states, exact=True)
        seen = np.flatnonzero(self.counts)
        if not len(seen):
            raise ModelError(
                "No transition has been seen, so there is nothing to learn. Start in a state with actions."
            )
        position = np.r_[position, len(states)]  # END is the last
        actions, action = encode_objects("action", [self.pairs[pair][1] for pair in seen], exact=True)
        state = position[[self.pairs[pair][0] for pair in seen]]
        order = np.lexsort((action, state))
        seen, state, action = seen[order], state[order], action[order]
        outcomes = [self.outcomes[pair] for pair in seen]
        successor = position[[following for each in outcomes for following in each]]
        times = np.array([n for each in outcomes for n in each.values()])
        rows = Rows.of(offsets(np.array(list(map(len, outcomes)))), successor, times)
        payoff = np.array(self.totals)[seen] / np.array(self.counts)[seen]
        worst = signed(min(signed(payoff, self.sense).min(), 0) / (1 - self.discount), self.sense)
        idle = set(range(len(position))) - set(state.tolist())
        untried = {int(position[s]) for s, pairs in enumerate(self.pairs_of) if pairs and s not in self.ended}
        draft = Draft(Labels("state", len(position)), actions, state, action, rows, payoff, self.sense)
        terminal = {s: worst if s in untried else 0.0 for s in idle}
        start = np.zeros(len(position))
        start[position[[self.numbers[state] for state in self.starts]]] = list(self.starts.values())
        model = assemble(draft, discount=self.discount, terminal=terminal, start=start, normalize=True)
        return Implied(model, states, seen, position)
