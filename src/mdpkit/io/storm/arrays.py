"""A model that Storm has built, as arrays.

stormpy shares none, and going through its entries takes longer than building them. So the large ones come by way of a
temporary UMB file, which is an archive of plain arrays.
"""

import json
import operator
import tarfile
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from mdpkit.model.labels import RESERVED_COLUMNS, Labels, label_array
from mdpkit.model.lattice import Form, encode_points
from mdpkit.model.rows import Rows, offsets
from mdpkit.runtime.jit import Array, Floats, Ints

_WIDEST = 56  # bits of a variable that one unaligned word always holds
_FILES = ("index.json", "state-to-choices.bin", "choice-to-branches.bin", "branch-to-", "valuations/states/valuations")


class Built:
    """States and choices are in Storm's order."""

    def __init__(self, stormpy: Any, model: Any) -> None:
        self.model, self.n_states = model, model.nr_states
        options = stormpy.io.UmbExportOptions()
        options.compression = stormpy.io.CompressionMode.NO_COMPRESSION
        with tempfile.TemporaryDirectory() as folder:
            stormpy.io.export_to_umb(_bare(stormpy, model), Path(folder, "model.umb"), options=options)
            with tarfile.open(Path(folder, "model.umb")) as archive:
                wanted = ((own.name, archive.extractfile(own)) for own in archive if own.name.startswith(_FILES))
                self._files = {name: file.read() for name, file in wanted if file}
        self.first = self._offsets("state-to-choices.bin", self.n_states)
        self.state = np.repeat(np.arange(self.n_states), np.diff(self.first))
        """That of each choice."""

    def _offsets(self, name: str, count: int) -> Ints:
        return np.frombuffer(self._files[name], "<i8") if name in self._files else np.arange(count + 1)

    def rows(self, position: Ints) -> Rows:
        """With each successor at its `position`."""
        successor = position.astype(np.int32)[np.frombuffer(self._files["branch-to-target.bin"], "<i8")]
        probability = np.frombuffer(self._files["branch-to-probability.bin"], "<f8")
        first = offsets(np.diff(self._offsets("choice-to-branches.bin", len(self.state))))
        return Rows.of(first, successor, probability)

    def variables(self) -> dict[str, Ints]:
        """The values in each state, by name. There are none if any is not a whole number or a boolean."""
        if not self.model.has_state_valuations():
            return {}
        valuations = self.model.state_valuations
        variables = sorted(valuations.get_all_variables(), key=operator.attrgetter("index"))
        if not all(own.has_integer_type() or own.has_boolean_type() for own in variables):
            return {}
        found = self._unpacked() if variables else {}
        return {
            own.name: found[own.name] if own.name in found else np.array(valuations.get_values_states(own), np.int64)
            for own in variables
        }

    def _unpacked(self) -> dict[str, Ints]:
        """Those of the usual kinds, from each state's string of bits."""
        classes = json.loads(self._files["index.json"])["valuations"]["states"]["classes"]
        layout, packed = classes[0]["variables"], self._files["valuations/states/valuations.bin"]
        if len(classes) > 1 or any(own.get("is-optional") for own in layout):
            return {}
        stride, packed = len(packed) // self.n_states, packed + bytes(8)
        found, bit = {}, 0
        for own in layout:
            size = own["padding"] if "padding" in own else own["type"]["size"]
            if (
                "name" in own
                and own["type"]["type"] in ("bool", "uint")
                and size <= _WIDEST
                and abs(own.get("offset", 0)) < 2**_WIDEST
            ):
                values = np.ndarray(self.n_states, "<i8", packed, bit // 8, (stride,)) >> bit % 8
                values &= 2**size - 1
                offset = own.get("offset", 0)  # small types save much of the time of loading
                found[own["name"]] = values.astype(np.min_scalar_type(-2 * (2**size + abs(offset)))) + offset
            bit += size
        return found

    def actions(self) -> tuple[Labels, Ints]:
        """A choice goes by its name; by name#number where a state has the name twice; by number if none has a name."""
        model, number = self.model, np.arange(len(self.state)) - self.first[self.state]
        names = sorted(model.choice_labeling.get_labels()) if model.has_choice_labeling() else []
        if all(map(str.isdigit, names)):
            return Labels("action", int(number.max()) + 1), number
        names = ["", *(name for name in names if not name.isdigit())]
        code = np.zeros(len(number), np.int64)
        numbered = np.ones(len(number), bool)
        for i, name in enumerate(names[1:], 1):
            code[members(model.choice_labeling.get_choices(name))] = i
        named = np.flatnonzero(code)
        key = self.state[named] * len(names) + code[named]
        order = np.argsort(key, kind="stable")  # which is quick, since the states are in order already
        repeats = np.diff(key[order], prepend=-1, append=-1) == 0
        numbered[named[order]] = repeats[:-1] | repeats[1:]
        key = np.where(numbered, number + 1, 0) * len(names) + code
        used = np.bincount(key) > 0
        parts = (divmod(own, len(names)) for own in np.flatnonzero(used).tolist())
        labels = label_array(f"{names[i]}#{k - 1}" if k else names[i] for k, i in parts)
        return Labels("action", labels), (np.cumsum(used) - 1)[key]

    def payoffs(self, structure: Any, counted: Collection[str]) -> Floats:
        payoff = np.zeros(len(self.state))
        if structure is not None:
            structure.reduce_to_state_based_rewards(self.model.transition_matrix, False)  # from transitions to pairs
            if structure.has_state_rewards and "exit" in counted:
                payoff += np.array(structure.state_rewards)[self.state]
            if structure.has_state_action_rewards and "steps" in counted:
                payoff += structure.state_action_rewards
        return payoff


def _bare(stormpy: Any, model: Any) -> Any:
    """With only the transitions and the variables, since UMB refuses some names of labels and rewards."""
    labels = stormpy.models.StateLabeling(model.nr_states)
    labels.add_label("init")
    parts = stormpy.models.SparseModelComponents[float](model.transition_matrix, labels)
    if model.has_state_valuations():
        parts.state_valuations = model.state_valuations
    return type(model)(parts)


def members(bits: Any) -> Ints:
    """Of one of Storm's sets."""
    return np.fromiter(bits, np.int64, bits.get_number_of_set_bits())


def states_of(variables: dict[str, Array], n_states: int) -> tuple[Labels, Ints]:
    """Labels from the state variables, or else numbers; and the position of each of Storm's states."""
    fields = {
        f"{name}_" if name in RESERVED_COLUMNS else name: values
        for name, values in variables.items()
        if not name.startswith("_") or np.ptp(values)  # Storm adds its own, such as JANI's location
    }
    if fields:
        form = Form((0,) * len(fields) if len(fields) > 1 else 0, tuple(fields))
        labels, position = encode_points("state", form, np.array(list(fields.values())).T, exact=True)
        if len(labels) == n_states:
            return labels, position
    return Labels("state", n_states), np.arange(n_states)
