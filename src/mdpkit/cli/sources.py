"""What a command's arguments name: a model or a policy, in a file or in the gallery."""

import ast
import inspect
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mdpkit as mk
from mdpkit.model.errors import blaming

_BUILDERS = ("polynomial", "piecewise_linear", "tiles", "radial")


def literal(text: str) -> Any:
    """A Python literal, in any letter case for true, false and none; or else the text itself."""
    words = {"true": True, "false": False, "none": None}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def file_of(source: str) -> Path:
    """The file that a source reads."""
    file, colon, _ = source.rpartition(".py:")
    return Path(f"{file}.py" if colon else source)


def model_from(
    source: str,
    settings: list[str],
    discount: float | None,
    terminal: list[str],
    start: str | None,
    normalize: bool,
    any_kind: bool = False,
) -> Any:
    """With `any_kind`, a Python file may also give a `Sampler` or an environment."""
    ends = dict(map(_state_and_worth, terminal))
    if not _is_code(source):
        if settings:
            raise ValueError(f"--set applies to gallery:NAME and FILE.py:NAME, not to {source}.")
        return mk.load(source, discount=discount, terminal=ends, start=start, normalize=normalize)
    values = dict(map(_setting, settings))
    model = _named(source, mk.gallery.MODELS, "model")
    if callable(model):
        model, values = _called(source, model, values), {}
    if not isinstance(model, mk.Model | mk.MDP):
        if any_kind and not values and (isinstance(model, mk.Sampler) or hasattr(model, "action_space")):
            return model
        raise ValueError(f"{source} is a {type(model).__name__}. Name a model, or a function that returns one.")
    values |= {"discount": discount} if discount is not None else {}
    values |= {"start": literal(start)} if start is not None else {}
    if isinstance(model, mk.MDP):
        if ends or normalize or set(values) - {"discount", "start"}:
            raise ValueError(f"{source} is a stored model: only its discount and its start can be set here.")
    else:
        values |= {"terminal": model.ends() | {literal(state): worth for state, worth in ends.items()}} if ends else {}
        values |= {"normalize": True} if normalize else {}
    return model.replace(**values)


def samples_from(
    source: str, settings: list[str], discount: float | None, terminal: list[str], start: str | None, normalize: bool
) -> Any:
    """A model as for `model_from`; or an environment, a `Sampler` or a log, to which its options do not apply."""
    from mdpkit.io.delimited import is_log, read_log

    if source.startswith("gym:"):
        origin = _environment(source.removeprefix("gym:"), dict(map(_setting, settings)))
    elif not _is_code(source) and is_log(Path(source)):
        origin, terminal = read_log(Path(source)), []
    elif isinstance(
        origin := model_from(source, settings, discount, terminal, start, normalize, True), mk.Model | mk.MDP
    ):
        return origin
    if terminal or start or normalize:
        raise ValueError(f"{source} gives only samples, so this option does not apply. Leave it out.")
    return origin


def log_terminals(origin: Any, terminal: list[str]) -> Any:
    """The states of --terminal, if the samples are a log."""
    if not (terminal and isinstance(origin, dict)):
        return None
    numbered = isinstance(origin["state"][0], int)
    return {literal(state) if numbered else state: worth for state, worth in map(_state_and_worth, terminal)}


def _environment(name: str, values: dict[str, Any]) -> Any:
    with blaming(f"gym:{name}, which needs Gymnasium installed"):
        import gymnasium

        return gymnasium.make(name, **values)


def policy_from(source: str, model: mk.Model | mk.MDP) -> Any:
    if source == "optimal":
        return mk.solve(model)
    if _is_code(source):
        return _named(source, mk.gallery.POLICIES, "policy")
    from mdpkit.io.policies import read_policy

    return read_policy(Path(source), model if isinstance(model, mk.MDP) else mk.tabulate(model))


def features_from(sources: list[str]) -> Any:
    def one(source: str) -> Any:
        if file_of(source).suffix == ".py":
            return _named(source, {}, "features")
        name, _, size = source.partition(":")
        if name not in _BUILDERS or not size:
            raise ValueError(
                f"--features {source}: use {', '.join(f'{each}:N' for each in _BUILDERS)} or FILE.py:NAME."
            )
        return getattr(mk.features, name)(literal(size))

    return mk.features.concatenate(*map(one, sources))


def relevance_from(source: str | None, model: mk.Model | mk.MDP, samples: int, seed: int) -> Any:
    if source is None:
        return None
    if source.startswith("geometric:"):
        return mk.geometric_states(model, literal(source.removeprefix("geometric:")), samples, seed)
    return mk.visited_states(model, policy_from(source, model), samples, seed)


def constraints_from(name: str, samples: int) -> Any:
    choices = {"relevant": None, "sampled": mk.constraints.sampled(samples), "cover": mk.constraints.conic_cover()}
    if name not in choices:
        raise ValueError(f"--constraints {name}: choose from {', '.join(choices)}.")
    return choices[name]


def _is_code(source: str) -> bool:
    return source.startswith("gallery:") or file_of(source).suffix == ".py"


def _named(source: str, gallery: dict[str, Any], usual_name: str) -> Any:
    if source.startswith("gallery:"):
        name, where, scope = source.removeprefix("gallery:"), "The gallery", gallery
    else:
        file = file_of(source)
        if not file.is_file():
            raise ValueError(f"{file}: no such file. Check the path.")
        sys.path.insert(0, str(file.resolve().parent))  # as when it is run as a script
        with blaming(str(file)):
            scope = runpy.run_path(str(file), run_name=f"mdpkit_{usual_name}")
        name, where = source.rpartition(".py:")[2] if ".py:" in source else usual_name, str(file)
    if name not in scope:
        offered = [
            key for key, value in scope.items() if isinstance(value, mk.Model | mk.MDP) or inspect.isfunction(value)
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


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--set {text} has no value. Write it as KEY=VALUE.")
    return key.strip(), literal(value.strip())


def _state_and_worth(text: str) -> tuple[str, float]:
    state, equals, worth = text.rpartition("=")
    try:
        return (state, float(worth)) if equals else (text, 0.0)
    except ValueError:
        return text, 0.0
