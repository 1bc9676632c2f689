"""PRISM, JANI, DRN, UMB and explicit models, which Storm reads and builds."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping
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

_UNNAMED, _NONE = "default", "none"  # as names of reward structures
_OUTSIDE = "out_of_bounds"  # Storm's label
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
        model, structure = _build(stormpy, path, rewards if costs is None else costs, constants or {})
        states, position = _states(model)
        ends = _terminal(model.labeling, terminal, states, position)
        if structure is None and rewards is None and costs is None and not any(ends.values()):
            raise ModelError(
                "It has no rewards. For the probability of reaching a label, give it a worth, as in "
                f"terminal={{'goal': 1}}. {_labels_of(model.labeling)}"
            )
        if start is None and (initial := position[list(model.initial_states)]).size:
            start = np.bincount(initial, minlength=len(states)) / len(initial)
        choices = model.is_nondeterministic_model
        first = np.array(model.nondeterministic_choice_indices) if choices else np.arange(model.nr_states + 1)
        state = np.repeat(np.arange(model.nr_states), np.diff(first))
        actions, action = _actions(model, state, np.arange(len(state)) - first[state])
        rows, payoff = _rows(model.transition_matrix, position), _payoffs(model, structure, state)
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


def _build(stormpy: Any, path: Path, name: str | None, constants: Mapping[str, Any]) -> tuple[Any, Any]:
    """Storm's model, and the chosen reward structure or None."""
    suffix = path.suffix.lower()
    if constants and suffix not in _SYMBOLIC:
        raise ModelError("Only PRISM and JANI models have constants. Leave out constants=.")
    if suffix in _SYMBOLIC:
        model = _from_program(stormpy, path, constants)
    elif suffix == ".tra":
        model, name = _from_explicit(stormpy, path, name), None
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
    return model, _chosen(model.reward_models, name)


def _from_program(stormpy: Any, path: Path, constants: Mapping[str, Any]) -> Any:
    if path.suffix.lower() == ".jani":
        program = stormpy.parse_jani_model(path, property_filter=[])[0]
    else:
        program = stormpy.parse_prism_program(path, prism_compatibility=True)
    _check_kind(program.model_type.name)
    undefined = [constant.name for constant in program.constants if not constant.defined]
    for name in constants.keys() - undefined:
        raise ModelError(f"It leaves no constant {name!r} open. Its open ones are: {', '.join(undefined) or 'none'}.")
    if missing := [name for name in undefined if name not in constants]:
        raise ModelError(
            f"It leaves {', '.join(missing)} open, and parametric models are not solved. "
            f"Give values, as in constants={{{missing[0]!r}: 1}}."
        )
    definitions = ",".join(f"{name}={str(value).lower()}" for name, value in constants.items())
    options = stormpy.BuilderOptions(build_full=True)
    options.set_build_choice_origins(False)
    options.set_add_out_of_bounds_state()  # or else a variable that leaves its range wraps around unseen
    model = stormpy.build_model(stormpy.instantiate_constants(program, definitions)[0], options=options)
    if model.labeling.contains_label(_OUTSIDE) and not model.labeling.get_states(_OUTSIDE).empty():
        raise ModelError("An update takes a variable out of its range. Widen the range, or guard the command.")
    return model


def _from_explicit(stormpy: Any, path: Path, name: str | None) -> Any:
    """Beside x.tra lie x.lab, and perhaps x.state.rew and x.trans.rew, or x.NAME.state.rew and x.NAME.trans.rew."""
    if not (labels := path.with_suffix(".lab")).is_file():
        raise ModelError(f"Its labels are missing. Put them beside it, in {labels.name}.")
    structures: dict[str, dict[str, Path]] = {}
    for file in path.parent.iterdir():
        for argument, ending in (("state_rewards", ".state.rew"), ("transition_rewards", ".trans.rew")):
            if file.name.startswith(f"{path.stem}.") and file.name.endswith(ending):
                structures.setdefault(file.name[len(path.stem) + 1 : -len(ending)], {})[argument] = file
    return stormpy.build_model_from_explicit(path, labels, **_chosen(structures, name) or {})


def _check_kind(kind: str) -> None:
    if kind not in ("DTMC", "MDP"):
        what = dict.fromkeys(("CTMC", "CTMDP", "MA"), "in continuous time") | {"POMDP": "partially observable"}
        raise ModelError(f"The model is {what.get(kind, 'of another kind')} ({kind}). Give a DTMC or an MDP.")


def _chosen(structures: Mapping[str, Any], name: str | None) -> Any:
    structures = {own or _UNNAMED: structure for own, structure in structures.items()}
    if name is None and len(structures) <= 1:
        return next(iter(structures.values()), None)
    if name not in (*structures, _NONE):
        problem = "several reward structures" if name is None else f"no reward structure {name!r}"
        raise ModelError(
            f"It has {problem}. Give rewards= (to maximise) or costs= (to minimise) one of: "
            f"{', '.join([*sorted(structures), _NONE])}."
        )
    return structures.get(name or "")


def _states(model: Any) -> tuple[Labels, Ints]:
    """Labels from the state variables, or else numbers; and the position of each of Storm's states."""
    numbers = Labels("state", model.nr_states), np.arange(model.nr_states)
    if not model.has_state_valuations():
        return numbers
    fields, valuations = {}, model.state_valuations
    for variable in sorted(valuations.get_all_variables(), key=operator.attrgetter("index")):
        if not (variable.has_integer_type() or variable.has_boolean_type()):
            return numbers
        values = np.array(valuations.get_values_states(variable), np.int64)
        if np.ptp(values) or not variable.name.startswith("_"):  # Storm adds its own, such as JANI's location
            fields[variable.name + "_" * (variable.name in RESERVED_COLUMNS)] = values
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
    return Labels("action", label_array(names[i] + f"#{k - 1}" * (k > 0) for k, i in parts)), action


def _rows(matrix: Any, position: Ints) -> Rows:
    """stormpy shares no arrays, so this takes one pass over its entries."""
    lengths = np.fromiter(map(len, map(matrix.get_row, range(matrix.nr_rows))), np.int64, matrix.nr_rows)
    fields = [("column", np.int64), ("value", np.float64)]
    entries = np.fromiter(((entry.column, entry.get_value()) for entry in matrix), fields, int(lengths.sum()))
    return Rows.of(offsets(lengths), position[entries["column"]].astype(np.int32), entries["value"])


def _payoffs(model: Any, structure: Any, state: Ints) -> Floats:
    payoff = np.zeros(len(state))
    if structure is not None:
        structure.reduce_to_state_based_rewards(model.transition_matrix, False)  # moves those of transitions to pairs
        if structure.has_state_rewards:
            payoff += np.array(structure.state_rewards)[state]
        if structure.has_state_action_rewards:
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
    if isinstance(state := as_in_file(name, states), str):
        raise ModelError(f"terminal= names {name!r}, which is neither a label nor a state. {_labels_of(labeling)}")
    return [state]


def _labels_of(labeling: Any) -> str:
    return f"Its labels are {', '.join(sorted(labeling.get_labels() - {_OUTSIDE}))}."
