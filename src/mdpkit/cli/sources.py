"""What a command's arguments name: a model or a policy, in a file or in the gallery."""

import ast
import dataclasses
import inspect
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mdpkit as mk
from mdpkit.bellman.storage.distributed.parts import Part
from mdpkit.cli.options import Aim, Source
from mdpkit.errors import blaming
from mdpkit.model.labels import plain
from mdpkit.policy.reading import is_uniform
from mdpkit.runtime.team import Team

if TYPE_CHECKING:
    from mdpkit.io.checking.report import Report

_BUILDERS = ("polynomial", "piecewise_linear", "tiles", "radial")


def literal(text: str) -> Any:
    """A Python literal, in any letter case for true, false and none; or else the text itself."""
    words = {"true": True, "false": False, "none": None}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _state(text: str) -> Any:
    value = literal(text)
    return plain(value) if isinstance(value, list | tuple | int | float | bool | str | None) else text


def file_of(source: str) -> Path:
    """The file that a source reads."""
    file, colon, _ = source.rpartition(".py:")
    return Path(f"{file}.py" if colon else source)


def model_from(source: Source, aim: Aim, *, any_kind: bool = False, by_time: bool = False, comm: Any = None) -> Any:
    """A Python file may also give, with `any_kind`, a `Sampler` or an environment; and `by_time`, a list of models."""
    if _is_code(source.name):
        return _coded(source, any_kind, by_time=by_time)
    model = _from_data(source, discount_matters=aim == Aim(), comm=comm)
    if not isinstance(model, mk.MDP | Part):
        raise ValueError(f"{source.name} holds a result, not a model. Name the model that it came from.")
    return model


def solvable_from(source: Source, aim: Aim, team: Team) -> Any:
    """As `model_from`; but of a native file, each rank reads only its share."""
    if team.size == 1 or not _is_native(source.name):
        return team.together(lambda: model_from(source, aim, by_time=True))
    return model_from(source, aim, comm=team)


def convertible_from(source: Source, *, whole: bool) -> Any:
    """A stored model or a saved result. A table keeps no discount, so only a `whole` model needs one."""
    found = _coded(source, False) if _is_code(source.name) else _from_data(source, discount_matters=whole)
    return mk.tabulate(found) if isinstance(found, mk.Model) else found


def checked(source: Source) -> "Report":
    if _is_code(source.name) or source.name.startswith("gym:") or source.min_count is not None:
        return mk.check(model_from(source, Aim(horizon=1)))
    return mk.check(source.name, discount=source.discount, **_terms(source), **_file_options(source))


def samples_from(source: Source) -> Any:
    """A model as for `model_from`; or an environment, a `Sampler` or a log, to which its options do not apply."""
    from mdpkit.io.tables.transitions import is_log

    if source.name.startswith("gym:"):
        _allow(source, "gives only samples", "settings")
        return _environment(source)
    if not _is_code(source.name) and source.min_count is None and is_log(Path(source.name), *_table_options(source)):
        _allow(source, "gives only samples", "terminal", "start", "columns", "sheet")
        return _with_real_states(_log(source))
    origin = model_from(source, Aim(), any_kind=True)
    if not isinstance(origin, mk.Model | mk.MDP):
        _allow(source, "gives only samples", "settings")
    return origin


def log_terminals(origin: Any, source: Source) -> Any:
    """The states of --terminal, if the samples are a log."""
    return _as_logged(_terms(source)["terminal"], origin) if source.terminal and isinstance(origin, dict) else None


def log_start(origin: Any, source: Source) -> Any:
    """The state of --start, if the samples are a log."""
    return next(iter(_as_logged({source.start: 1}, origin))) if source.start and isinstance(origin, dict) else None


def _with_real_states(log: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """States that are all written like 0.5 or (0.5, -1.2) become numbers, so that features can read them."""
    texts = {*log["state"], *log["next_state"]}
    if not (all(isinstance(text, str) for text in texts) and any("." in text for text in texts)):
        return log
    states = {text: _state(text) for text in texts}
    parts = (part for state in states.values() for part in (state if isinstance(state, tuple) else [state]))
    if len(set(states.values())) < len(texts) or not all(isinstance(part, int | float) for part in parts):
        return log
    return log | {role: [states[text] for text in log[role]] for role in ("state", "next_state")}


def settings_of(texts: list[str] | None, option: str = "--set") -> dict[str, Any]:
    settings = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise ValueError(f"{option} {text} has no value. Write it as KEY=VALUE.")
        settings[key.strip()] = literal(value.strip())
    return settings


def _from_data(source: Source, *, discount_matters: bool, comm: Any = None) -> Any:
    discount = source.discount
    terms = _terms(source)
    if discount is None and source.interest is None and not discount_matters and not _has_discount(source):
        discount = 1.0
    if discount is None and (source.name.startswith("gym:") or source.min_count is not None):
        raise ValueError(f"{source.name} holds no discount. Give one with --discount, such as 0.95.")
    if source.name.startswith("gym:"):
        _allow(source, "is an environment", "settings", *terms)
        terms |= {"terminal": {_state(s): worth for s, worth in terms["terminal"].items()} or None}
        terms |= {"start": source.start and literal(source.start)}
        return mk.from_gymnasium(_environment(source), discount=discount or 0.0, **terms)
    if source.min_count is not None:
        _allow(source, "is a log", "terminal", "start", "columns", "sheet", "min_count", "unknown")
        log = _log(source)
        start = log_start(log, source)
        dynamics = {"terminal": log_terminals(log, source), "min_count": source.min_count, "unknown": source.unknown}
        return mk.from_log(log, discount=discount or 0.0, start=start, **dynamics)
    try:
        return mk.load(
            source.name, discount=discount, interest=source.interest, comm=comm, **terms, **_file_options(source)
        )
    except mk.ModelError as error:
        from mdpkit.io.tables.transitions import is_log

        if not (source.rewards or source.costs) and is_log(Path(source.name), *_table_options(source)):
            raise mk.ModelError(f"{error} If it is a log, estimate the model with --min-count 1.") from None
        raise


def _coded(source: Source, any_kind: bool, *, by_time: bool = False) -> Any:
    _allow(source, "is code", "interest", "settings", "terminal", "start", "normalize")
    name = source.name
    values = settings_of(source.settings)
    model = named(name, mk.gallery.MODELS, "model")
    if callable(model):
        model = _called(name, model, values)
        values = {}
    if _is_list_of_models(model):
        if not by_time:
            raise ValueError(
                f"{name} is a list of models, which only solve, evaluate and simulate take. Name one model."
            )
        later = dataclasses.replace(source, start=None)
        return [_with_settings(own, later if time else source, values) for time, own in enumerate(model)]
    if not isinstance(model, mk.Model | mk.MDP):
        if any_kind and not values and (isinstance(model, mk.Sampler) or hasattr(model, "action_space")):
            return model
        raise ValueError(f"{name} is a {type(model).__name__}. Name a model, or a function that returns one.")
    return _with_settings(model, source, values)


def _is_list_of_models(thing: Any) -> bool:
    return isinstance(thing, list | tuple) and bool(thing) and all(isinstance(x, mk.Model | mk.MDP) for x in thing)


def _with_settings(model: mk.Model | mk.MDP, source: Source, settings: dict[str, Any]) -> mk.Model | mk.MDP:
    name, ends, values = source.name, _terms(source)["terminal"], dict(settings)
    values |= {"discount": source.discount} if source.discount is not None else {}
    values |= {"interest": source.interest} if source.interest is not None else {}
    values |= {"start": literal(source.start)} if source.start is not None else {}
    if isinstance(model, mk.MDP):
        if ends or source.normalize or set(values) - {"discount", "interest", "start"}:
            raise ValueError(f"{name} is a stored model: only its discount and its start can be set here.")
    else:
        values |= {"terminal": model.ends() | {_state(state): worth for state, worth in ends.items()}} if ends else {}
        values |= {"normalize": True} if source.normalize else {}
    return model.replace(**values) if values else model


def _allow(source: Source, reason: str, *names: str) -> None:
    """Refuse any other option that is given."""
    for name, value in vars(source).items():
        if name not in ("name", "discount", *names) and value is not None and value is not False and value != []:
            option = {"settings": "set", "columns": "column"}.get(name, name.replace("_", "-"))
            raise ValueError(f"{source.name} {reason}, so --{option} does not apply. Leave it out.")


def _terms(source: Source) -> dict[str, Any]:
    ends = dict(map(_state_and_worth, source.terminal or ()))
    return {"terminal": ends, "start": source.start, "normalize": source.normalize}


def _file_options(source: Source) -> dict[str, Any]:
    if source.unknown is not None:
        raise ValueError("--unknown applies to a model estimated from a log. Give --min-count, or leave it out.")
    options = dict(zip(("columns", "sheet"), _table_options(source), strict=True))
    options |= {name: getattr(source, name) for name in ("rewards", "costs", "layout", "property")}
    return options | {"constants": settings_of(source.settings) or None}


def _table_options(source: Source) -> tuple[Any, str | None]:
    settings_of(source.columns, "--column")
    pairs = [text.split("=", 1) for text in source.columns or ()]
    ignored = [name for role, name in pairs if role == "ignore"]
    return dict(pairs) | ({"ignore": ignored} if ignored else {}) or None, source.sheet


def _log(source: Source) -> dict[str, list[Any]]:
    from mdpkit.io.tables.transitions import read_log

    return read_log(Path(source.name), *_table_options(source))


def _as_logged(states: dict[str, float], log: dict[str, list[Any]]) -> dict[Any, float]:
    numbered = not isinstance(log["state"][0], str)
    return {literal(state) if numbered else state: figure for state, figure in states.items()}


def _has_discount(source: Source) -> bool:
    if Path(source.name).suffix.lower() not in (".npz", ".mat"):
        return False
    from mdpkit.io.arrays import holds_discount

    return holds_discount(Path(source.name), _table_options(source)[0])


def _is_native(name: str) -> bool:
    return Path(name).suffix.lower() == ".npz"


def _environment(source: Source) -> Any:
    values = settings_of(source.settings)
    with blaming(f"{source.name}, which needs Gymnasium installed"):
        import gymnasium

        return gymnasium.make(source.name.removeprefix("gym:"), **values)


def policy_from(source: str, model: Any, aim: Aim) -> Any:
    if source == "optimal":
        return mk.solve(model, **vars(aim))
    if is_uniform(source):
        return source
    if _is_code(source):
        return named(source, mk.gallery.POLICIES, "policy")
    if _is_native(source):
        saved = mk.load(source)
        if not isinstance(saved, mk.Policy):
            raise ValueError(f"{source} holds no policy. Name a saved solution.")
        return saved
    from mdpkit.io.tables.policies import read_policy

    model = model[0] if isinstance(model, list) else model
    return read_policy(Path(source), model if isinstance(model, mk.MDP) else mk.tabulate(model))


def features_from(sources: list[str]) -> Any:
    def one(source: str) -> Any:
        if _is_code(source):
            return named(source, mk.gallery.FEATURES, "features")
        name, _, size = source.partition(":")
        if name not in _BUILDERS or not size:
            builders = ", ".join(f"{each}:N" for each in _BUILDERS)
            raise ValueError(f"--features {source}: use {builders}, gallery:NAME or FILE.py:NAME.")
        return getattr(mk.features, name)(literal(size))

    return mk.features.concatenate(*map(one, sources))


def relevance_from(source: str | None, model: mk.Model | mk.MDP, samples: int, spacing: int | None, seed: int) -> Any:
    if source is None:
        return None
    if source.startswith("geometric:"):
        return mk.geometric_states(model, literal(source.removeprefix("geometric:")), samples, seed)
    return mk.visited_states(model, policy_from(source, model, Aim()), samples, seed, spacing=spacing)


def constraints_from(name: str, samples: int) -> Any:
    choices = {"relevant": None, "sampled": mk.constraints.sampled(samples), "cover": mk.constraints.conic_cover()}
    if name not in choices:
        raise ValueError(f"--constraints {name}: choose from {', '.join(choices)}.")
    return choices[name]


def _is_code(source: str) -> bool:
    return source.startswith("gallery:") or file_of(source).suffix == ".py"


def named(source: str, gallery: dict[str, Any], usual_name: str) -> Any:
    """What gallery:NAME, FILE.py:NAME or FILE.py stands for."""
    if source.startswith("gallery:"):
        name = source.removeprefix("gallery:")
        where = "The gallery"
        scope = gallery
    else:
        file = file_of(source)
        if not file.is_file():
            raise ValueError(f"{file}: no such file. Check the path.")
        sys.path.insert(0, str(file.resolve().parent))  # as when it is run as a script
        with blaming(str(file)):
            scope = runpy.run_path(str(file), run_name=f"mdpkit_{usual_name}")
        name = source.rpartition(".py:")[2] if ".py:" in source else usual_name
        where = str(file)
    if name not in scope:
        offered = [
            key
            for key, value in scope.items()
            if isinstance(value, mk.Model | mk.MDP) or inspect.isfunction(value) or _is_list_of_models(value)
        ]
        raise ValueError(f"{where} has no {usual_name} named {name!r}. It has {', '.join(offered) or 'none'}.")
    return scope[name]


def _called(source: str, build: Callable[..., Any], values: dict[str, Any]) -> Any:
    signature = inspect.signature(build)
    try:
        signature.bind(**values)
    except TypeError as error:
        raise ValueError(f"{source}: {error}. Its settings are {', '.join(signature.parameters) or 'none'}.") from None
    with blaming(" ".join([source, *(f"{key}={value!r}" for key, value in values.items())])):
        return build(**values)


def _state_and_worth(text: str) -> tuple[str, float]:
    state, equals, worth = text.rpartition("=")
    try:
        return (state, float(worth)) if equals else (text, 0.0)
    except ValueError:
        return text, 0.0
