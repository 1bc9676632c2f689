"""Ask a model that runs as plain Python for each pair's outcomes, once, and only write them down.

They are checked and merged afterwards, by the same loop as any others, at the speed of machine code.
"""

import array
import math
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.diagnose import check_state
from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.primitives import conform
from mdpkit.compiler.runner import encode_labels
from mdpkit.compiler.states import endless, search_limit
from mdpkit.compiler.twins import refuse_twins
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.runtime.jit import Floats, Ints

_STRIDE = 5000  # outcomes between looks at whether to compile; only speed rests on it


class Recorded(NamedTuple):
    found_as: Ints
    """For each state, its turn in the search."""
    first_pair: Ints
    action: Ints
    first: Ints
    chance: Floats
    successor: Ints
    payoff: Floats


class _Numbering(dict[Any, int]):
    """Gives each new label the next number, unless it is `closed`."""

    def __init__(self) -> None:
        self.labels: list[Any] = []
        self.closed = False

    def __missing__(self, label: Any) -> int:
        if self.closed:
            raise KeyError(label)
        label = label if type(label) is int else conform(label, None)
        self[label] = number = len(self.labels)
        self.labels.append(label)
        return number


class Recording:
    """A search through the model's `grid`, or from its start, that can be left and taken up again."""

    def __init__(self, model: Model, grid: Labels | None, max_states: int | None) -> None:
        self._model, self._grid = model, grid
        self._limit = search_limit(max_states, plain=True) if grid is None else len(grid)
        self._states, self._actions = _Numbering(), _Numbering()
        self._first_pair, self._first, self._action = array.array("q", [0]), array.array("q", [0]), array.array("q")
        self._chance, self._successor, self._payoff = array.array("d"), array.array("q"), array.array("d")
        self._checked = 0
        """The number of states among which twins were last looked for."""

    @property
    def states(self) -> list[Any]:
        return self._states.labels

    @property
    def done(self) -> int:
        return len(self._first_pair) - 1

    @property
    def pairs(self) -> int:
        return len(self._action)

    @property
    def outcomes(self) -> int:
        return len(self._chance)

    def advance(self, dynamics: Dynamics) -> bool:
        """Record some more states. Returns whether all are done."""
        if not self.states:
            grid = self._grid
            self._states.labels = self._model.starts()[0] if grid is None else grid.listed(np.arange(len(grid)))
            self._states.update(zip(self.states, range(len(self.states)), strict=True))
            self._states.closed = grid is not None
        began = self.done
        try:
            self._record(dynamics)
        except Exception:
            for state in self.states[began : self.done + 1]:
                check_state(self._model, state, self._grid)
            raise
        complete = self.done == len(self.states)
        is_endless = len(self.states) > self._limit
        if self._grid is None and (complete or is_endless or len(self.states) > 4 * self._checked):
            refuse_twins(self.states)
            self._checked = len(self.states)
        if is_endless:
            raise endless(self._limit)
        return complete

    def _record(self, dynamics: Dynamics) -> None:
        # Lists are quicker to append to than arrays, and local names to read than attributes.
        states, numbers, codes, first_pair = self.states, self._states, self._actions, self._first_pair
        actions, action_args, transitions, extra = dynamics[2:6]
        forbidding = -dynamics.sign * math.inf
        chances, successors, payoffs, taken, ends = (list[Any]() for _ in range(5))
        pairs, turn = self.pairs, self.done
        while turn < len(states) and len(chances) < _STRIDE:
            state = states[turn]
            for action in actions(state, *action_args):
                for chance, following, payoff in (
                    transitions(state, action, *extra) if extra else transitions(state, action)
                ):
                    chances.append(chance)
                    if chance > 0.0:
                        successors.append(-1 if payoff == forbidding else numbers[following])
                        payoffs.append(payoff)
                    else:
                        successors.append(-1)
                        payoffs.append(0.0)
                taken.append(codes[action])
                ends.append(len(chances))
            first_pair.append(pairs + len(ends))
            turn += 1
        self._first.frombytes((np.array(ends, np.int64) + self.outcomes).tobytes())
        self._action.fromlist(taken)
        self._chance.fromlist(chances)
        self._successor.fromlist(successors)
        self._payoff.fromlist(payoffs)

    def finished(self) -> tuple[Labels, Labels, Recorded]:
        """The labels of the states and of the actions, and the outcomes with positions among those."""
        states, positions = self._grid, np.arange(len(self.states))
        if states is None:
            states, positions = encode_labels(self._model, "state", self.states, exact=True)
        actions, codes = encode_labels(self._model, "action", self._actions.labels, exact=False)
        recorded = Recorded(
            found_as=np.argsort(positions),
            first_pair=np.asarray(self._first_pair),
            action=codes[np.asarray(self._action)].astype(np.int64),
            first=np.asarray(self._first),
            chance=np.asarray(self._chance),
            successor=positions[np.asarray(self._successor)].astype(np.int64, copy=False),
            payoff=np.asarray(self._payoff),
        )
        return states, actions, recorded
