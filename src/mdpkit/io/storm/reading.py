"""From a file to a stored model: for a property, or with the payoffs and terminal states that the user names."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.io.storm.arrays import Built, members, states_of
from mdpkit.io.storm.properties import ALL_REWARDS, Question, for_building, jani_sums, parsed, question_of
from mdpkit.io.tables.cells import as_in_file
from mdpkit.model.assemble import Draft, assemble
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import Sense, checked_discount, signed, terminal_states
from mdpkit.runtime.jit import Array, Floats, Ints, frozen

_SYMBOLIC = (".prism", ".pm", ".nm", ".jani")

_UNNAMED = "default"  # the name of a reward structure that has none
_NONE = "none"  # in place of a name, for no rewards at all
_OUTSIDE = "_OutOfBoundsBit"  # the variable that Storm sets where an update leaves a variable's range
_OUT_OF_RANGE = "An update takes a variable out of its range. Widen the range, or guard the command."
_LONGEST_HEADER = 2**16  # of a DRN or an explicit file
_PRISM_EXPORT = re.compile(rb"\s*(?:#.*\n\s*)*\d+[ \t]+\d+(?:[ \t]+\d+)?[ \t\r]*\n")


class _Terms(NamedTuple):
    """What makes a problem of Storm's transitions."""

    payoff: Floats
    """By choice, in Storm's order."""
    sense: Sense
    worth: Floats
    """By position, and NaN where the process goes on."""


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
        raise ModelError(
            f"{path} holds no discount. Give one with discount=, such as 1 for the total until the end; "
            "or ask a question with property=."
        )
    checked_discount(discount, undiscounted=True)
    with _storm(path) as stormpy:
        if rewards is not None and costs is not None:
            raise ModelError("Name a reward structure in rewards= (to maximise) or costs= (to minimise), not both.")
        name = rewards if costs is None else costs
        # With no worth at the end either, paying nothing would ask nothing, so "none" can then only be a name.
        pays_nothing = name == _NONE and isinstance(terminal, Mapping) and any(terminal.values())
        if _is_symbolic(path, constants):
            program = _instantiated(stormpy, _program(stormpy, path, [])[0], constants or {}, [])[0]
            model = _from_program(stormpy, program, stormpy.BuilderOptions(build_full=True))
        else:
            model = _from_listing(stormpy, path, name, pays_nothing)
        structure, counted = _structure(model, path, name, pays_nothing)
        built = Built(stormpy, model)
        states, position = _checked_states(built)
        worth = _terminal(model.labeling, terminal, states, position)
        if structure is None and name is None and not np.nan_to_num(worth).any():
            raise ModelError(
                "It has no rewards. For the probability of reaching a label, give it a worth, as in "
                f"terminal={{'goal': 1}}. {_labels_of(model.labeling.get_labels())}"
            )
        terms = _Terms(built.payoffs(structure, counted), "max" if costs is None else "min", worth)
        return _assembled(built, states, position, terms, start, discount=discount, normalize=normalize)


def read_property(
    path: Path, text: str, *, constants: Mapping[str, Any] | None, start: Any = None, normalize: bool = False
) -> MDP:
    """The model whose optimal value answers a property, which is in PRISM's syntax or is named in a JANI file."""
    with _storm(path) as stormpy:
        model, question, counted = _built_for(stormpy, path, text.strip(), constants)
        if question.filtered and len(model.initial_states) > 1 and start is None:
            raise ModelError(
                f"The property has a filter over {len(model.initial_states):,} initial states, which mdpkit does not "
                f"answer. Ask for {question.formula} alone, and read the values of the states where start is above 0."
            )
        built = Built(stormpy, model)
        states, position = _checked_states(built)
        worth = np.full(len(states), np.nan)
        if question.constraint is not None:
            worth[position[~_holds(stormpy, model, question.constraint)]] = 0
        if question.target is not None:
            worth[position[_holds(stormpy, model, question.target)]] = question.operator == "P"
        if question.operator == "R":
            payoff = built.payoffs(model.reward_models[_asked(model.reward_models, question)], counted)
        else:
            payoff = np.full(len(built.state), float(question.operator == "T"))
        terms = _Terms(payoff, question.sense or "max", worth)
        mdp = _assembled(built, states, position, terms, start, discount=1, normalize=normalize)
    must_end = question.operator != "P" and question.target is not None
    return dataclasses.replace(mdp, must_end=must_end, horizon=question.steps)


def _built_for(
    stormpy: Any, path: Path, text: str, constants: Mapping[str, Any] | None
) -> tuple[Any, Question, Collection[str]]:
    """Storm's model, the question, and which of its rewards count."""
    if not _is_symbolic(path, constants):
        question = question_of(stormpy, parsed(stormpy, text, None))
        model = _from_listing(stormpy, path, question.structure, pays_nothing=question.operator != "R")
        _check_question(question, model, model.labeling.get_labels())
        return model, question._replace(structure=None) if path.suffix.lower() == ".tra" else question, ALL_REWARDS
    jani = path.suffix.lower() == ".jani"
    program, own = _program(stormpy, path, [text])
    sums = jani_sums(path) if jani else {}
    if jani and not own and (text in sums or "[" not in text):
        problem = "Storm cannot read its" if text in sums else "It has no"
        raise ModelError(f"{problem} property {text!r}. Its properties are: {', '.join(sums) or 'none'}.")
    program, (stated,) = _instantiated(stormpy, program, constants or {}, own or [parsed(stormpy, text, program)])
    question = question_of(stormpy, stated)
    labels = question.labels if jani else [label.name for label in program.labels]
    _check_question(question, program, [*labels, "init", "deadlock"])
    if question.operator == "R" and not jani:
        _asked([structure.name for structure in program.reward_models], question)
    simple = for_building(stormpy, question, program)
    options = stormpy.BuilderOptions([simple.formula], stormpy.io.SymbolicModelDescription(program))
    model = _from_program(stormpy, program, options)
    return model, simple._replace(formula=question.formula), (sums.get(text) or (None, ALL_REWARDS))[1]


def _check_question(question: Question, model: Any, labels: Collection[str]) -> None:
    if question.sense is None and model.model_type.name == "MDP":
        name = question.operator
        raise ModelError(f"The model has choices, so the property must say which: {name}min=? or {name}max=?.")
    if unknown := [label for label in question.labels if label not in labels]:
        raise ModelError(f"The property names the label {unknown[0]!r}, which the model lacks. {_labels_of(labels)}")


def _asked(structures: Collection[str], question: Question) -> str:
    """The name of the reward structure that a property means."""
    name = question.structure or ""
    if name in structures or (not name and len(structures) == 1):
        return name if name in structures else next(iter(structures))
    problem = f"no reward structure {name!r}" if name else "several reward structures" if structures else "no rewards"
    listed = f' Name one of {", ".join(sorted(structures))}, as in R{{"{max(structures)}"}}.' if structures else ""
    raise ModelError(f"It has {problem}.{listed or ' For the number of steps, ask for T.'}")


def _holds(stormpy: Any, model: Any, condition: Any) -> Array:
    mask = np.zeros(model.nr_states, bool)
    mask[members(stormpy.model_checking(model, condition).get_truth_values_vector())] = True
    return mask


def _assembled(built: Built, states: Labels, position: Ints, terms: _Terms, start: Any, **settings: Any) -> MDP:
    actions, action = built.actions()
    state, ends = position[built.state], ~np.isnan(terms.worth)
    kept = np.flatnonzero(~ends[state])
    kept = kept[np.argsort(state[kept] * len(actions) + action[kept])]
    rows = built.rows(position).take(kept)
    draft = Draft(states, actions, state[kept], action[kept], rows, terms.payoff[kept], terms.sense, ends_if_idle=True)
    mdp = assemble(draft, start=as_in_file(start, states), **settings)
    weights, initial = mdp.start, position[members(built.model.initial_states_as_bitvector)]
    if start is None and initial.size:
        weights = frozen(np.bincount(initial, minlength=len(states)) / len(initial))
    worth = signed(np.where(ends, terms.worth, 0.0), terms.sense)
    return dataclasses.replace(mdp, terminal_reward=frozen(worth), start=weights)


def _checked_states(built: Built) -> tuple[Labels, Ints]:
    model = built.model
    variables = built.variables()
    if not variables and model.has_state_valuations():
        flags = [own for own in model.state_valuations.get_all_variables() if own.name == _OUTSIDE]
        outside = any(any(model.state_valuations.get_values_states(flag)) for flag in flags)
    else:
        outside = _OUTSIDE in variables and bool(variables[_OUTSIDE].any())
    if outside:
        raise ModelError(_OUT_OF_RANGE)
    return states_of(variables, built.n_states)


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


def _is_symbolic(path: Path, constants: Mapping[str, Any] | None) -> bool:
    if constants and path.suffix.lower() not in _SYMBOLIC:
        raise ModelError("Only PRISM and JANI models have constants. Leave out constants=.")
    return path.suffix.lower() in _SYMBOLIC


def _from_listing(stormpy: Any, path: Path, name: str | None, pays_nothing: bool) -> Any:
    """Of a file that lists its states. Of Storm's explicit files, only the rewards of this name are read."""
    suffix = path.suffix.lower()
    if suffix == ".tra":
        model = _from_explicit(stormpy, path, name, pays_nothing)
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
    return model


def _structure(model: Any, path: Path, name: str | None, pays_nothing: bool) -> tuple[Any, Collection[str]]:
    """The chosen reward structure or None, and which of its rewards count."""
    structures, suffix = model.reward_models, path.suffix.lower()
    if suffix == ".tra":
        name = None  # only the chosen rewards were read
    sums = jani_sums(path) if suffix == ".jani" else {}
    properties = {own: found for own, found in sums.items() if found and isinstance(found[0], str)}
    if name in properties and name not in structures and properties[name][0] in structures:
        variable, counted = properties[name]
        return structures[variable], counted
    chosen = _chosen(structures, name, pays_nothing)
    ways = {own: counted for own, (variable, counted) in properties.items() if variable == chosen}
    if len(set(ways.values())) > 1:
        raise ModelError(
            f"Its properties add up the reward {chosen!r} in different ways. "
            f"Give rewards= (to maximise) or costs= (to minimise) the name of one of them: {', '.join(ways)}."
        )
    return None if chosen is None else structures[chosen], next(iter(ways.values()), ALL_REWARDS)


def _program(stormpy: Any, path: Path, names: list[str]) -> tuple[Any, list[Any]]:
    """With those of a JANI file's properties that have these names."""
    if path.suffix.lower() == ".jani":
        program, properties = stormpy.parse_jani_model(
            path, property_filter=[own for own in names if own in jani_sums(path)]
        )
    else:
        program, properties = stormpy.parse_prism_program(path, prism_compatibility=True), []
    _check_kind(program.model_type.name)
    return program, list(properties)


def _instantiated(
    stormpy: Any, program: Any, constants: Mapping[str, Any], properties: list[Any]
) -> tuple[Any, list[Any]]:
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
    program, properties = stormpy.instantiate_constants(program, definitions, properties)
    return program, properties


def _from_program(stormpy: Any, program: Any, options: Any) -> Any:
    options.set_build_state_valuations()
    options.set_build_choice_labels()
    options.set_build_choice_origins(False)
    options.set_add_out_of_bounds_state()  # or else a variable that leaves its range wraps around unseen
    try:
        return stormpy.build_model(program, options=options)
    except RuntimeError as error:
        if "reserved when adding out of bounds states" in str(error):  # the model has a label of Storm's name for them
            raise ModelError(_OUT_OF_RANGE) from None
        raise


def _from_explicit(stormpy: Any, path: Path, name: str | None, pays_nothing: bool) -> Any:
    """Beside x.tra lie x.lab, and perhaps x.state.rew and x.trans.rew, or x.NAME.state.rew and x.NAME.trans.rew."""
    with path.open("rb") as stream:
        if _PRISM_EXPORT.match(stream.read(_LONGEST_HEADER)):
            raise ModelError(
                "It is in PRISM's explicit format, which begins with counts, and only Storm's is read, which begins "
                "with dtmc or mdp. Load the .prism file that it came from, or export the model as .umb."
            )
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


def _terminal(labeling: Any, terminal: Any, states: Labels, position: Ints) -> Floats:
    """Each state's worth, or NaN. One of Storm's labels stands for the states that carry it."""
    if isinstance(terminal, str | list | set | frozenset):
        terminal = dict.fromkeys([terminal] if isinstance(terminal, str) else terminal, 0.0)
    parts: Iterable[tuple[Ints, Floats]]
    if isinstance(terminal, Mapping):
        parts = (_named(labeling, name, worth, states, position) for name, worth in terminal.items())
    else:
        parts = [terminal_states(terminal, states)]
    ends = np.full(len(states), np.nan)
    for positions, worth in parts:
        if (torn := positions[np.abs(ends[positions] - worth) > 0]).size:
            state, first = states[torn[0]], ends[torn[0]]
            raise ModelError(f"terminal= makes state {state!r} worth both {first:g} and {worth[0]:g}. Keep one.")
        ends[positions] = worth
    return ends


def _named(labeling: Any, name: Any, worth: Any, states: Labels, position: Ints) -> tuple[Ints, Floats]:
    if isinstance(name, str) and labeling.contains_label(name):
        positions = position[members(labeling.get_states(name))]
        return positions, terminal_states(dict.fromkeys(states.listed(positions[:1]), worth), states)[1]
    state = as_in_file(name, states)
    if isinstance(state, str):
        labels = _labels_of(labeling.get_labels())
        raise ModelError(f"terminal= names {name!r}, which is neither a label nor a state. {labels}")
    return terminal_states({state: worth}, states)


def _labels_of(labels: Collection[str]) -> str:
    return f"Its labels are {', '.join(sorted(labels))}."
