"""What an exact method is."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from mdpkit.bellman.capabilities import Capability
from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.methods.goal import Goal

Backups = Callable[[Operator, Vector, Goal], Iterator[Backup]]
"""An endless generator of backups from a start. The driver certifies them, and decides when to stop."""


class Method(NamedTuple):
    backups: Callable[..., Iterator[Backup]]
    needs: frozenset[Capability] = frozenset()
    options: tuple[str, ...] = ()
    """The arguments of `solve` that are passed on to `backups`."""
    needs_damping: bool = False
    """Whether, without a discount, it would circle for ever on a periodic chain."""
    decomposes: bool = False
    """Whether it is needed only for the components of the model that are too hard to solve in topological order."""

    def given(self, options: dict[str, Any]) -> "Method":
        return self._replace(backups=partial(self.backups, **options)) if options else self
