"""Digests of the package's own source, which tell whether machine code on disk was compiled from it."""

import contextlib
import functools
import hashlib
import os
import re
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^\s*(?:from (mdpkit[\w.]*) import (\([^)]*\)|.*)|import (mdpkit[\w.]*))", re.MULTILINE)


def _read_sources() -> dict[str, bytes]:
    sources = {}
    for folder, _, names in os.walk(_PACKAGE):
        package = ".".join(["mdpkit", *Path(folder).relative_to(_PACKAGE).parts])
        for name in names:
            with contextlib.suppress(OSError):  # such as an editor's lock, which is a link to nothing
                if name.endswith(".py"):
                    sources[f"{package}.{name[:-3]}".removesuffix(".__init__")] = Path(folder, name).read_bytes()
    return sources


_SOURCES = _read_sources()


def sources_unchanged() -> bool:
    """If not, a module imported since this one may differ from its digest, and nothing should be saved."""
    return _read_sources() == _SOURCES


@functools.cache
def digest_of_sources(*modules: str) -> str:
    """Of some modules and all that they import from the package. For a module outside it, of all of the package."""
    reached, waiting = set(), list(modules if _SOURCES.keys() >= set(modules) else _SOURCES)
    while waiting:
        if (module := waiting.pop()) not in reached:
            reached.add(module)
            waiting += _imports_and_digest(module)[0]
    return hashlib.sha256(b"".join(_imports_and_digest(module)[1] for module in sorted(reached))).hexdigest()


@functools.cache
def _imports_and_digest(module: str) -> tuple[list[str], bytes]:
    named = []
    for origin, members, whole in _IMPORT.findall(_SOURCES[module]):
        named += [origin, whole, *(origin + b"." + member for member in re.findall(rb"\w+", members))]
    return [name for name in map(bytes.decode, named) if name in _SOURCES], hashlib.sha256(_SOURCES[module]).digest()
