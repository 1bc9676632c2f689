"""PRISM, JANI, DRN, UMB and explicit models, which Storm reads and builds."""

import contextlib
import json
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.io.tables.cells import as_in_file
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.labels import RESERVED_COLUMNS, Labels, label_array
from mdpkit.model.lattice import Form, encode_points
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, offsets
from mdpkit.model.terms import Sense, checked_discount, terminal_states
from mdpkit.runtime.jit import Floats, Ints

_SYMBOLIC = (".prism", ".pm", ".nm", ".jani")

_UNNAMED = "default"  # the name of a reward structure that has none
_NONE = "none"  # in place of a name, for no rewards at all
_OUTSIDE = "_OutOfBoundsBit"  # the variable that Storm sets where an update leaves a variable's range
_OUT_OF_RANGE = "An update takes a variable out of its range. Widen the range, or guard the command."
_ALL_REWARDS = frozenset({"steps", "exit"})  # JANI's words for those of transitions, and those of states
_LONGEST_HEADER = 2**16  # of a DRN file


def read_storm(
    path: Path,
    *,
    discount: float | None,
    terminal: Any = None,
    start: Any = None,
    normalize: bool = False,
    rewards: str | None = None,
    costs: str | None = None,
    constants: Mapping[str, Any] | None = None,
) -> MDP:
    """`rewards` names a reward structure to maximise, or `costs` one to minimise; "none" pays nothing.

    `terminal` takes Storm's labels as well as states. `constants` defines those that the model leaves open.
    """
    if discount is None:
        raise ModelError(f"{path} holds no discount. Give one with discount=, such as 1 for the total until the end.")
    checked_discount(discount, undiscounted=True)
    with _storm(path) as stormpy:
        if rewards is not None and costs is not None:
            raise ModelError("Name a reward structure in rewards= (to maximise) or costs= (to minimise), not both.")
        sense: Sense = "max" if costs is None else "min"
        name = rewards if costs is None else costs
        # With no worth at the end either, paying nothing would ask nothing, so "none" can then only be a name.
        pays_nothing = name == _NONE and isinstance(terminal, Mapping) and any(terminal.values())
        model, structure, counted = _build(stormpy, path, name, pays_nothing, constants or {})
        states, position = _states(model)
        ends = _terminal(model.labeling, terminal, states, position)
        if structure is None and rewards is None and costs is None and not any(ends.values()):
            raise ModelError(
                "It has no rewards. For the probability of reaching a label, give it a worth, as in "
                f"terminal={{'goal': 1}}. {_labels_of(model.labeling)}"
            )
        initial = position[list(model.initial_states)]
        if start is None and initial.size:
            start = np.bincount(initial, minlength=len(states)) / len(initial)
        choices = model.is_nondeterministic_model
        first = np.array(model.nondeterministic_choice_indices) if choices else np.arange(model.nr_states + 1)
        state = np.repeat(np.arange(model.nr_states), np.diff(first))
        actions, action = _actions(model, state, np.arange(len(state)) - first[state])
        rows = _rows(model.transition_matrix, position)
        payoff = _payoffs(model, structure, counted, state)
        draft = Draft(states, actions, position[state], action, rows, payoff, sense)
        return assemble(draft, discount=discount, terminal=ends, start=as_in_file(start, states), normalize=normalize)


@contextlib.contextmanager
def _storm(path: Path) -> Iterator[Any]:
    """stormpy, kept from printing. Errors, its own included, become ours and name the file."""
    try:
        import stormpy
    except ImportError:
        raise ModelError(f"{path}: this format needs stormpy. Install it: pip install stormpy.") from None
    if not path.is_file():
        raise ModelError(f"{path}: no such file. Check the path.")
    level = stormpy.developer.get_log_level()
    stormpy.developer.set_log_level(stormpy.developer.LogLevel.OFF)
    try:
        yield stormpy
    except ModelError as error:
        raise type(error)(f"{path}: {error}") from None
    except (RuntimeError, ValueError, IndexError, OSError, stormpy.exceptions.StormError) as error:
        raise ModelError(
            f"{path}: Storm cannot read it as a DTMC or an MDP without parameters or intervals. {str(error).strip()}"
        ) from None
    finally:
        stormpy.developer.set_log_level(level)


def _build(
    stormpy: Any, path: Path, name: str | None, pays_nothing: bool, constants: Mapping[str, Any]
) -> tuple[Any, Any, Collection[str]]:
    """Storm's model, the chosen reward structure or None, and which of its rewards count."""
    suffix = path.suffix.lower()
    if constants and suffix not in _SYMBOLIC:
        raise ModelError("Only PRISM and JANI models have constants. Leave out constants=.")
    if suffix in _SYMBOLIC:
        model = _from_program(stormpy, path, constants)
    elif suffix == ".tra":
        model = _from_explicit(stormpy, path, name, pays_nothing)
        name = None  # only the chosen rewards were read
    elif suffix == ".drn":
        options = stormpy.io.DirectEncodingParserOptions()
        with path.open("rb") as file:  # Storm refuses to read action names from a file without this line
            options.build_choice_labeling = b"@nr_choices" in file.read(_LONGEST_HEADER)
        model = stormpy.build_model_from_drn(path, options=options)
    else:
        options = stormpy.io.UmbImportOptions()
        options.value_type = stormpy.io.UmbImportValueType.DOUBLE
        options.build_choice_labeling = options.build_state_valuations = True
        model = stormpy.build_model_from_umb(path, options=options)
    _check_kind(model.model_type.name)
    if model.supports_uncertainty:
        raise ModelError("Its probabilities are intervals. Give each a number.")
    structures = model.reward_models
    properties = _reward_properties(path) if suffix == ".jani" else {}
    if name in properties and name not in structures and properties[name][0] in structures:
        variable, counted = properties[name]
        return model, structures[variable], counted
    chosen = _chosen(structures, name, pays_nothing)
    ways = {own: counted for own, (variable, counted) in properties.items() if variable == chosen}
    if len(set(ways.values())) > 1:
        raise ModelError(
            f"Its properties add up the reward {chosen!r} in different ways. "
            f"Give rewards= (to maximise) or costs= (to minimise) the name of one of them: {', '.join(ways)}."
        )
    return model, None if chosen is None else structures[chosen], next(iter(ways.values()), _ALL_REWARDS)


def _reward_properties(path: Path) -> dict[str, tuple[str, frozenset[str]]]:
    """For each of a JANI file's properties that adds up a variable: the variable, and which of its rewards count."""

    def sums(part: Any) -> Iterator[tuple[str, frozenset[str]]]:
        if isinstance(part, dict) and isinstance(part.get("exp"), str) and part.get("accumulate"):
            yield part["exp"], _ALL_REWARDS & set(part["accumulate"])
        elif isinstance(part, dict | list):
            for inner in part.values() if isinstance(part, dict) else part:
                yield from sums(inner)

    properties = json.loads(path.read_bytes()).get("properties", [])
    return {own["name"]: found for own in properties for found in sums(own)}


def _from_program(stormpy: Any, path: Path, constants: Mapping[str, Any]) -> Any:
    if path.suffix.lower() == ".jani":
        program = stormpy.parse_jani_model(path, property_filter=[])[0]
    else:
        program = stormpy.parse_prism_program(path, prism_compatibility=True)
    _check_kind(program.model_type.name)
    undefined = [constant.name for constant in program.constants if not constant.defined]
    if unknown := [name for name in constants if name not in undefined]:
        listed = ", ".join(undefined) or "none"
        raise ModelError(f"It leaves no constant {unknown[0]!r} open. Its open ones are: {listed}.")
    if missing := [name for name in undefined if name not in constants]:
        raise ModelError(
            f"It leaves {', '.join(missing)} open, and parametric models are not solved. "
            f"Give values, as in constants={{{missing[0]!r}: 1}}."
        )
    definitions = ",".join(f"{name}={str(value).lower()}" for name, value in constants.items())
    options = stormpy.BuilderOptions(build_full=True)
    options.set_build_choice_origins(False)
    options.set_add_out_of_bounds_state()  # or else a variable that leaves its range wraps around unseen
    try:
        model = stormpy.build_model(stormpy.instantiate_constants(program, definitions)[0], options=options)
    except RuntimeError as error:
        if "reserved when adding out of bounds states" in str(error):  # the model has a label of Storm's name for them
            raise ModelError(_OUT_OF_RANGE) from None
        raise
    valuations = model.state_valuations
    flags = [variable for variable in valuations.get_all_variables() if variable.name == _OUTSIDE]
    if flags and any(valuations.get_values_states(flags[0])):
        raise ModelError(_OUT_OF_RANGE)
    return model


def _from_explicit(stormpy: Any, path: Path, name: str | None, pays_nothing: bool) -> Any:
    """Beside x.tra lie x.lab, and perhaps x.state.rew and x.trans.rew, or x.NAME.state.rew and x.NAME.trans.rew."""
    labels = path.with_suffix(".lab")
    if not labels.is_file():
        raise ModelError(f"Its labels are missing. Put them beside it, in {labels.name}.")
    structures: dict[str, dict[str, Path]] = {}
    for file in path.parent.iterdir():
        for argument, ending in (("state_rewards", ".state.rew"), ("transition_rewards", ".trans.rew")):
            if file.name.startswith(f"{path.stem}.") and file.name.endswith(ending):
                structures.setdefault(file.name[len(path.stem) + 1 : -len(ending)], {})[argument] = file
    chosen = _chosen(structures, name, pays_nothing)
    return stormpy.build_model_from_explicit(path, labels, **({} if chosen is None else structures[chosen]))


def _check_kind(kind: str) -> None:
    if kind not in ("DTMC", "MDP"):
        what = dict.fromkeys(("CTMC", "CTMDP", "MA"), "in continuous time") | {"POMDP": "partially observable"}
        raise ModelError(f"The model is {what.get(kind, 'of another kind')} ({kind}). Give a DTMC or an MDP.")


def _chosen(structures: Collection[str], name: str | None, pays_nothing: bool) -> str | None:
    """Storm's name for the structure that the user means, or None for no rewards. Quotes, as in PRISM, mark a name."""
    unnamed = _UNNAMED + "_" if _UNNAMED in structures else _UNNAMED
    names = {own or unnamed: own for own in structures}
    if name is None and len(names) <= 1:
        return next(iter(structures), None)
    if pays_nothing or (name == _NONE and name not in names):
        return None
    if name is None or name.strip('"') not in names:
        problem = "several reward structures" if name is None else f"no reward structure {name!r}"
        raise ModelError(
            f"It has {problem}. Give rewards= (to maximise) or costs= (to minimise) one of: "
            f"{', '.join([*sorted(names), _NONE])}."
        )
    return names[name.strip('"')]


def _states(model: Any) -> tuple[Labels, Ints]:
    """Labels from the state variables, or else numbers; and the position of each of Storm's states."""
    numbers = Labels("state", model.nr_states), np.arange(model.nr_states)
    if not model.has_state_valuations():
        return numbers
    fields = {}
    valuations = model.state_valuations
    for variable in sorted(valuations.get_all_variables(), key=operator.attrgetter("index")):
        if not (variable.has_integer_type() or variable.has_boolean_type()):
            return numbers
        values = np.array(valuations.get_values_states(variable), np.int64)
        if np.ptp(values) or not variable.name.startswith("_"):  # Storm adds its own, such as JANI's location
            fields[f"{variable.name}_" if variable.name in RESERVED_COLUMNS else variable.name] = values
    if not fields:
        return numbers
    form = Form((0,) * len(fields) if len(fields) > 1 else 0, tuple(fields))
    labels, position = encode_points("state", form, np.column_stack(list(fields.values())), exact=True)
    return (labels, position) if len(labels) == model.nr_states else numbers


def _actions(model: Any, state: Ints, number: Ints) -> tuple[Labels, Ints]:
    """A choice goes by its name; by name#number where a state has the name twice; by number if there are no names."""
    names = sorted(model.choice_labeling.get_labels()) if model.has_choice_labeling() else []
    if all(map(str.isdigit, names)):
        return Labels("action", int(number.max()) + 1), number
    names = ["", *(name for name in names if not name.isdigit())]
    code = np.zeros(len(state), np.int64)
    for i, name in enumerate(names[1:], 1):
        code[list(model.choice_labeling.get_choices(name))] = i
    _, group, sizes = np.unique(state * len(names) + code, return_inverse=True, return_counts=True)
    suffix = np.where((code == 0) | (sizes[group] > 1), number + 1, 0)
    keys, action = np.unique(suffix * len(names) + code, return_inverse=True)
    parts = (divmod(key, len(names)) for key in keys.tolist())
    return Labels("action", label_array(f"{names[i]}#{k - 1}" if k else names[i] for k, i in parts)), action


def _rows(matrix: Any, position: Ints) -> Rows:
    """stormpy shares no arrays, so this takes one pass over its entries."""
    lengths = np.fromiter(map(len, map(matrix.get_row, range(matrix.nr_rows))), np.int64, matrix.nr_rows)
    fields = [("column", np.int64), ("value", np.float64)]
    entries = np.fromiter(((entry.column, entry.get_value()) for entry in matrix), fields, int(lengths.sum()))
    return Rows.of(offsets(lengths), position[entries["column"]].astype(np.int32), entries["value"])


def _payoffs(model: Any, structure: Any, counted: Collection[str], state: Ints) -> Floats:
    payoff = np.zeros(len(state))
    if structure is not None:
        structure.reduce_to_state_based_rewards(model.transition_matrix, False)  # moves those of transitions to pairs
        if structure.has_state_rewards and "exit" in counted:
            payoff += np.array(structure.state_rewards)[state]
        if structure.has_state_action_rewards and "steps" in counted:
            payoff += structure.state_action_rewards
    return payoff


def _terminal(labeling: Any, terminal: Any, states: Labels, position: Ints) -> dict[Any, float]:
    """{state: worth}, with each of Storm's labels replaced by the states that carry it."""
    if isinstance(terminal, str | list | set | frozenset):
        terminal = dict.fromkeys([terminal] if isinstance(terminal, str) else terminal, 0.0)
    parts: Iterable[Any] = [terminal]
    if isinstance(terminal, Mapping):
        parts = (dict.fromkeys(_named(labeling, name, states, position), worth) for name, worth in terminal.items())
    ends: dict[Any, float] = {}
    for part in parts:
        positions, values = terminal_states(part, states)
        for state, worth in zip(states.listed(positions), values.tolist(), strict=True):
            if ends.setdefault(state, worth) != worth:
                raise ModelError(f"terminal= makes state {state!r} worth both {ends[state]:g} and {worth:g}. Keep one.")
    return ends


def _named(labeling: Any, name: Any, states: Labels, position: Ints) -> list[Any]:
    if isinstance(name, str) and labeling.contains_label(name):
        return states.listed(position[list(labeling.get_states(name))])
    state = as_in_file(name, states)
    if isinstance(state, str):
        raise ModelError(f"terminal= names {name!r}, which is neither a label nor a state. {_labels_of(labeling)}")
    return [state]


def _labels_of(labeling: Any) -> str:
    return f"Its labels are {', '.join(sorted(labeling.get_labels()))}."
