"""`help()` is enough to make each public call."""

import doctest
import inspect
import re
import shutil
import typing
from pathlib import Path

import numpy as np
import pytest

import mdpkit as mk

MODULES = [mk, mk.features, mk.constraints, mk.gallery]
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
FUNCTIONS = {name: thing for name, thing in PUBLIC.items() if inspect.isfunction(thing)}
BUILT_BY_USERS = {f"mdpkit.{name}": getattr(mk, name) for name in ("Model", "Sampler", "Stepper")}
METHODS = {
    method.__qualname__: method
    for kind in filter(inspect.isclass, PUBLIC.values())
    for base in kind.__mro__
    for name in vars(base).get("_public", ())
    if inspect.isfunction(method := inspect.getattr_static(kind, name, None))
}
EVERYTHING = FUNCTIONS | BUILT_BY_USERS | METHODS


@pytest.mark.parametrize("name", EVERYTHING)
def test_the_docstring_names_each_argument(name):
    text = inspect.getdoc(EVERYTHING[name]) or ""
    arguments = set(inspect.signature(EVERYTHING[name]).parameters) - {"self", "state"}
    assert text
    assert [argument for argument in arguments if not re.search(rf"\b{argument}\b", text)] == []


@pytest.mark.parametrize("name", FUNCTIONS | BUILT_BY_USERS)
def test_each_argument_has_a_real_type(name):
    parameters = inspect.signature(EVERYTHING[name]).parameters.values()
    assert [p.name for p in parameters if p.annotation in (typing.Any, "Any", p.empty)] == []


@pytest.mark.parametrize(
    "name", [name for name in EVERYTHING if name not in METHODS or ">>>" in (METHODS[name].__doc__ or "")]
)
def test_the_example_runs(name, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(EVERYTHING[name]), {"mk": mk, "np": np}, name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(example)
    assert (result.attempted > 0, result.failed) == (True, 0)


@pytest.mark.parametrize("module", MODULES)
def test_tab_completion_shows_only_public_names(module):
    assert {name for name in dir(module) if not name.startswith("_")} == set(module.__all__)


def test_a_model_hides_its_internals():
    model = mk.gallery.queue(size=5)
    assert not {"rows", "first_pair", "loan", "extra", "axes"} & {*dir(model), *dir(mk.tabulate(model))}
