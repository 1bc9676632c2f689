"""A file holds no classes. So a plan's enums and dataclasses are saved as named tuples, until its model is given."""

import collections
import dataclasses
import enum
from collections.abc import Callable
from typing import Any

from mdpkit.compiler.diagnose import some_labels
from mdpkit.errors import ModelError
from mdpkit.model.axes import AxisGrid
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.lattice import LatticeLabels, NamedLabels
from mdpkit.model.mdp import MDP


class StandIns:
    def __init__(self) -> None:
        self.classes: dict[str, Any] = {}
        """Those met so far, by name."""
        self._tuples: dict[type, Any] = {}

    @classmethod
    def met_in(cls, model: Model | MDP) -> "StandIns":
        self = cls()
        if isinstance(model, MDP):
            examples = [model.state_labels, model.action_labels]
        else:
            states, actions, _ = some_labels(model)
            examples = [Labels("state", label_array([*states, *model.ends(), *actions]))]
        for labels in examples:
            self.replacing(labels)
        return self

    def replacing(self, labels: Labels) -> Labels:
        return _mapped(labels, self._stand_in)

    def originals(self, labels: Labels) -> Labels:
        try:
            return _mapped(labels, self._original)
        except (KeyError, ValueError):
            raise ModelError(
                "This plan was made for another model: its enums or dataclasses differ. Restore it with its own."
            ) from None

    def _stand_in(self, label: Any) -> Any:
        kind = type(label)
        if isinstance(label, enum.Enum) and label.name in kind.__members__:  # as a mixture of flags is not
            parts = {"name": label.name}
        elif dataclasses.is_dataclass(kind):
            parts = {name: self._stand_in(getattr(label, name)) for name in _fields(kind)}
        else:
            return _with_parts(label, self._stand_in)
        if kind not in self._tuples:
            if self.classes.setdefault(kind.__name__, kind) is not kind:
                raise ModelError(f"The labels have two classes named {kind.__name__}. Rename one, to save the plan.")
            self._tuples[kind] = collections.namedtuple(kind.__name__, list(parts), rename=True)
        return self._tuples[kind](*parts.values())

    def _original(self, label: Any) -> Any:
        kind = self.classes.get(type(label).__name__)
        if kind is None:
            return _with_parts(label, self._original)
        if issubclass(kind, enum.Enum):
            return kind[label[0]]
        return kind(**dict(zip(_fields(kind), map(self._original, label), strict=True)))


def _fields(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


def _with_parts(label: Any, convert: Callable[[Any], Any]) -> Any:
    if not isinstance(label, tuple | frozenset):
        return label
    return getattr(label, "_make", type(label))(map(convert, label))


def _mapped(labels: Labels, convert: Callable[[Any], Any]) -> Labels:
    """Labels in any of the compact forms hold only numbers."""
    if isinstance(labels, LatticeLabels | AxisGrid) or labels.numbered or labels.array.dtype != object:
        return labels
    array = label_array(map(convert, labels.array))
    return (
        NamedLabels(labels.kind, array, labels.fields)
        if isinstance(labels, NamedLabels)
        else Labels(labels.kind, array)
    )
