"""A model for each time, and how one time's states lead to the next's."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias, cast

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.model.arguments import check_model
from mdpkit.model.axes import Axis, AxisGrid
from mdpkit.model.clock import NO_TIMES
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import with_common_labels
from mdpkit.model.matching import same_labels
from mdpkit.model.mdp import MDP
from mdpkit.model.outline import Outline
from mdpkit.model.terms import Sense, Start
from mdpkit.runtime.jit import Array, Floats, Ints

Models: TypeAlias = Model | MDP | Sequence[Model | MDP]
"""A model, or a list with one for each time."""


@dataclasses.dataclass(frozen=True, eq=False)
class Timeline:
    """Model t offers the actions of time t, and discounts what follows them. Its next states are those of t + 1."""

    models: list[Model | MDP]
    repeat: bool
    """Whether the first model follows the last."""

    @classmethod
    def of(cls, given: Sequence[Model | MDP], *, repeat: bool) -> "Timeline":
        if not len(given):
            raise ModelError("The list of models is empty. Give a model for each time.")
        checked: dict[int, Model | MDP] = {}
        for time, model in enumerate(given):
            if id(model) not in checked:
                with at_time(time):
                    checked[id(model)] = check_model(model, undiscounted=True)
            if model.clock:
                raise ModelError(NO_TIMES)
            if model.sense != given[0].sense:
                raise ModelError(f"The models of times 0 and {time} mix rewards and costs. Give all the same sense.")
        return cls([checked[id(model)] for model in given], repeat)

    def __len__(self) -> int:
        return len(self.models)

    @property
    def discount(self) -> float:
        """Over all the times together."""
        return math.prod(model.discount for model in self.models)

    @property
    def sense(self) -> Sense:
        return self.models[0].sense

    @property
    def start(self) -> Start | None:
        return self.models[0].start

    def replace(self, *, start: Start) -> "Timeline":
        return Timeline([self.models[0].replace(start=start), *self.models[1:]], self.repeat)

    def after(self, time: int) -> int | None:
        """The time that follows, unless this is the last."""
        return (time + 1) % len(self) if self.repeat or time + 1 < len(self) else None


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Leading(Model):
    """A model with a grid, whose next states may be off it. It lists those too, as terminal ones."""

    own: Model
    listing: Any
    """All its states."""
    onto: Model | None
    """That of the next time, if next states are shared among the points of its grid, or clipped to them."""

    @classmethod
    def of(cls, own: Model, listing: Labels, beyond: Sequence[Any], onto: Model | None) -> "Leading":
        settings = own.settings()
        settings["terminal"] = own.ends() | dict.fromkeys(beyond, 0.0)
        return cls(**settings, own=own, listing=listing, onto=onto)

    def __post_init__(self) -> None:
        """Its own model has been checked."""

    def some_state(self) -> Any:
        return self.own.some_state()

    def starts(self) -> tuple[list[Any], Floats]:
        return self.own.starts()

    def ends(self) -> dict[Any, float]:
        return cast(dict[Any, float], self.terminal)

    def axes(self) -> list[Axis]:
        return (self.onto or self.own).axes()

    @property
    def moves_onto_grid(self) -> bool:
        return self.onto is not None

    @cached_property
    def axis_grid(self) -> AxisGrid:
        return (self.onto or self.own).axis_grid

    def grid_size(self) -> int:
        return len(self.listing)

    def grid_labels(self) -> Any:
        return self.listing

    def listed_grid(self) -> Labels:
        return cast(Labels, self.listing)


def moves_onto(model: Model | MDP, following: Model | MDP) -> bool:
    """Whether the model's next states are shared among the points of another grid, or clipped to them."""
    if not (isinstance(model, Model) and isinstance(following, Model)) or model.grid is None or following.grid is None:
        return False
    return (model.moves_onto_grid or following.real_axes > 0) and model.axes() != following.axes()


@contextlib.contextmanager
def at_time(time: int) -> Iterator[None]:
    """Say in an error which model of a list is at fault."""
    try:
        yield
    except (ModelError, TypeError) as error:
        error.args = (f"At time {time}: {error}",)
        raise


def lacking_state(state: object, time: int) -> ModelError:
    return ModelError(
        f"The process can go on to the state {state!r}, which the model of time {time} lacks. "
        "Add it there, or keep the process from it."
    )


def places(labels: Labels, among: Labels) -> Ints | slice:
    """Where each label stands among others, or -1; a whole slice if they are the same."""
    return slice(None) if same_labels(labels, among) else among.positions(labels.array)


def gathered(values: Array, at: Ints | slice, otherwise: Array | float) -> Array:
    """The values at some `places`."""
    return values if isinstance(at, slice) else np.where(at < 0, otherwise, values[at])


@dataclasses.dataclass(frozen=True, eq=False)
class Epoch:
    """One time's model with its states listed. `mdp` may list further states, without actions, that it leads to."""

    mdp: Enumerated
    states: Labels
    following: Labels
    """The states of the next time."""

    @cached_property
    def own(self) -> Ints | slice:
        """Where the time's states stand in `mdp`."""
        return places(self.states, self.mdp.state_labels)

    @cached_property
    def onward(self) -> Ints | slice:
        """Where each state of `mdp` stands at the next time. One with -1 is terminal, or nothing leads to it."""
        return places(self.mdp.state_labels, self.following)

    def ahead(self, values: Array, otherwise: Array | float) -> Array:
        """The next time's values, for each state of `mdp`."""
        return gathered(values, self.onward, otherwise)

    def outline(self) -> Outline:
        """Of the time's own states."""
        mdp, own = self.mdp, self.own
        terms = mdp.terminal_reward[own], None, mdp.discount, mdp.sense, mdp.terminal[own]
        return Outline(self.states, *terms, (mdp.n_pairs, mdp.n_transitions), Labels("action", 0))


def round_the_season(epochs: Sequence[Epoch]) -> tuple[Ints, list[Ints]]:
    """Number the states of all times in turn. Gives each time's first number, and where its `mdp`'s states lead.

    A terminal state that the next time lacks keeps the number that it has at its own time.
    """
    first = np.cumsum([0, *(len(epoch.states) for epoch in epochs)])
    targets = []
    for time, epoch in enumerate(epochs):
        staying = np.zeros(epoch.mdp.n_states, np.int64)
        staying[epoch.own] = np.arange(first[time], first[time + 1])
        targets.append(epoch.ahead(first[(time + 1) % len(epochs)] + np.arange(len(epoch.following)), staying))
    return first, targets


def stacked(parts: Sequence[dict[str, Array]]) -> dict[str, Array]:
    """The rows of several times in one table. Labels keep their own types, and a column that a time lacks has None."""
    table = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        columns = [part[name] if name in part else np.full(len(next(iter(part.values()))), None) for part in parts]
        table[name] = np.concatenate(columns, dtype=object if len({own.dtype.kind for own in columns}) > 1 else None)
    return table


def common_actions(labels: Sequence[Labels], codes: Sequence[Ints]) -> tuple[Labels, list[Ints]]:
    """One list of actions for several times that each have their own, and each time's codes in it."""
    if all(own is labels[0] for own in labels):
        return labels[0], list(codes)
    used = [np.unique(own).astype(np.int64) for own in codes]
    common, renamed = with_common_labels([own.flat(which) for own, which in zip(labels, used, strict=True)], used)
    kind = np.min_scalar_type(len(common))
    return common, [new[own].astype(kind) for new, own in zip(renamed, codes, strict=True)]
