"""What all results have in common."""

import abc
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mdpkit.compiler.deferred import Deferred, deferred
from mdpkit.criteria.criterion import Criterion
from mdpkit.errors import ModelError
from mdpkit.model.arguments import check_model
from mdpkit.model.display import Framed
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, frame_of, joined_columns
from mdpkit.model.matching import Sense, StateValues, values_in
from mdpkit.model.mdp import MDP
from mdpkit.model.outline import Outline
from mdpkit.policy.base import Policy
from mdpkit.policy.table import TablePolicy
from mdpkit.results import shapes
from mdpkit.runtime.jit import Array, Floats, Ints

if TYPE_CHECKING:
    import polars as pl
    from scipy.sparse import csr_array

NO_START = "The model has no start. Give start= when you build it, or use value_of(state)."


class Judged(Policy, Framed):
    """A policy that was found under some criterion."""

    def own_criterion(self) -> Criterion | None:
        """The one by which `evaluate` and `simulate` judge it by default, if that is not simply the model's."""
        return None


class Result(Judged, StateValues):
    """A policy with a value for each state, in the sign of the model's payoffs.

    Any result serves as a policy, as `initial` and as `terminal_values`, for any model with the same labels. It can be
    pickled, and the copy leaves out a stored model's transitions.
    """

    _public: ClassVar[tuple[str, ...]] = ("start_value", "states", "to_frame", "value_of")

    @property
    @abc.abstractmethod
    def states(self) -> Array:
        """The states that the result lists. A `Model`'s tuples of d ints come as an (S, d) array."""

    @abc.abstractmethod
    def value_of(self, state: Any) -> float:
        """The value of `state`."""

    @property
    @abc.abstractmethod
    def start_value(self) -> float:
        """The expected value from the model's start."""

    @abc.abstractmethod
    def to_frame(self) -> "pl.DataFrame":
        """The result as a Polars frame."""

    def _pickled(self) -> dict[str, Any]:
        """The attributes that a pickled copy keeps."""
        return dict(vars(self))

    def __getstate__(self) -> bytes:
        import cloudpickle  # labels and features may be of types that plain pickle cannot find by name

        return cloudpickle.dumps(self._pickled())  # type: ignore[no-any-return]

    def __setstate__(self, state: bytes) -> None:
        import cloudpickle

        vars(self).update(cloudpickle.loads(state))


class ListedResult(Result):
    """One with an entry for each state of `mdp`."""

    _public: ClassVar[tuple[str, ...]] = (
        *("grid_axes", "mdp", "on_grid", "policy", "policy_grid", "transition_matrix", "value", "value_grid"),
    )

    mdp: Enumerated
    _find_policy: Callable[[], Policy]

    @property
    @abc.abstractmethod
    def value(self) -> Floats:
        """The value of each of `states`."""

    @property
    def states(self) -> Array:
        return self.mdp.states

    @property
    def sense(self) -> Sense:
        return self.mdp.sense

    def value_of(self, state: Any) -> float:
        return float(sum(share * self.value[position] for share, position in self.mdp.state_labels.around(state)))

    def values_for(self, states: Labels, name: str) -> Floats:
        return values_in(self.value, self.mdp.state_labels, states, name)

    @property
    def start_value(self) -> float:
        if self.mdp.start is None:
            raise ModelError(NO_START)
        possible = np.flatnonzero(self.mdp.start)
        return float(self.mdp.start[possible] @ self.value[possible])

    def action(self, state: Any) -> Any:
        return self.bare().action(state)

    @cached_property
    def policy(self) -> Array:
        """The `action` of each state. A terminal one has -1 if the actions are integers other than -1, else None."""
        return self.table.as_array()

    def on_grid(self, by_state: Array) -> Array:
        """An array `by_state`, with an axis for each field of the state. A place without a state has NaN or None."""
        return shapes.on_grid(self.mdp.state_labels, by_state)

    @property
    def grid_axes(self) -> dict[str, Array]:
        """Each field's values along its axis of `on_grid`."""
        return {name: levels for name, (levels, _) in shapes.axes_of(self.mdp.state_labels).items()}

    @property
    def value_grid(self) -> Floats:
        """`value`, with an axis for each field of the state."""
        return self.on_grid(self.value)

    @property
    def policy_grid(self) -> Array:
        """`policy`, with an axis for each field of the state."""
        return self.on_grid(self.policy)

    def transition_matrix(self) -> "csr_array[np.float64]":
        """The policy's probabilities from each state to each, as a sparse array. A terminal state stays where it is.

        Over a horizon they are those of time 0. In continuous time, `mdp.clock.rate * (P - I)` holds the rates.
        """
        return shapes.transition_matrix(self._listed_model(), self.table)

    def _listed_model(self) -> MDP | Deferred:
        if isinstance(self.mdp, Deferred):
            return self.mdp
        model = check_model(self.mdp, undiscounted=True)
        return model if isinstance(model, MDP) else deferred(model)

    def bare(self) -> Policy:
        return self._bare

    @cached_property
    def _bare(self) -> Policy:
        return self._find_policy()

    @cached_property
    def table(self) -> TablePolicy:
        """The policy at time 0."""
        table = self.bare().at_time(0)
        assert isinstance(table, TablePolicy)
        return table

    def policy_columns(self, states: Ints, figures: dict[str, Floats]) -> dict[str, Array]:
        """A row for each action that these states may take, with some figures that go by state."""
        rows, actions = self.table.columns(states)
        own = {name: column[rows] for name, column in figures.items()}
        return joined_columns(self.mdp.state_labels.columns(rows), actions, own)

    def _pickled(self) -> dict[str, Any]:
        kept = super()._pickled()
        if type(self.mdp) is not Outline:  # the way to the policy may lead through the transitions
            kept["_bare"] = self.bare()
            kept.pop("_find_policy", None)
        return kept | {"mdp": Outline.of(self.mdp, Labels("action", 0))}


class Listing(ListedResult):
    """Just values and a policy."""

    def __init__(self, mdp: Enumerated, value: Floats, policy: Policy) -> None:
        self.mdp, self._value, self._find_policy = mdp, value, lambda: policy

    @property
    def value(self) -> Floats:
        return self._value

    def to_frame(self) -> "pl.DataFrame":
        return frame_of(self.policy_columns(np.arange(self.mdp.n_states), {"value": self.value}))


def model_behind(policy: Any) -> Model | MDP:
    """The one that a result was found for."""
    held = (getattr(policy, name, None) for name in ("model", "mdp") if isinstance(policy, Policy))
    for model in held:
        if isinstance(model, Model | Enumerated) and not isinstance(model, Outline):
            return check_model(model, undiscounted=True)
    raise ModelError("This policy does not hold its model's transitions. Give the model as the second argument.")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a long job. `solution` is the best result that it had; a solve's bounds hold."""

    def __init__(self, solution: Result) -> None:
        super().__init__(solution)
        self.solution = solution

    def __str__(self) -> str:
        return f"The best answer so far is this exception's .solution: {self.solution!r}"
