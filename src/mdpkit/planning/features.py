"""Features made from a sample of states, with no knowledge of the model.

A hinge is max(z, 0) for an affine function z of the state's parts, and comes with its square. Sums of them are
piecewise quadratic, as the values of queues and stocks nearly are, and they grow no faster than that beyond the sample.
"""

import contextlib
import dataclasses
import math
import numbers
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.coordinates import varying_shape
from mdpkit.features.basis import numbers_of
from mdpkit.features.builders import Builtin, Features, concatenate, polynomial
from mdpkit.features.builtin import HINGES, Block
from mdpkit.features.edges import NO_EDGES, OwnEdges, near_edges
from mdpkit.features.modes import NO_MODES, by_mode, count_features, count_modes
from mdpkit.features.neural import Network, by_network
from mdpkit.features.places import NO_PLACES, by_place, count_places
from mdpkit.model.display import counted
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import LatticeLabels
from mdpkit.runtime.jit import Floats

FEW_HINGES, MOST_MONOMIALS = 16, 70
"""As many as a linear program, or a direct search, can afford."""

# The mixture of directions. Only the quality of the candidates rests on these.
_PLAIN_SHARE = 0.4  # lie along one part of the state, a running sum of parts, or the difference of two
_RIDGE = 1e-4  # relative to a hinge's variance, in judging how far the others can stand in for it
_BITS = 4  # that stand for a part of a state that is not a number


class Recipe(NamedTuple):
    """All that it takes to make the same features again, apart from the user's own."""

    given: bool
    """Whether the user's features are among them."""
    degree: int
    """Of the monomials."""
    hinges: Floats
    """A column for each: its constant, and then a slope for each coordinate."""
    embedded: bool = False
    """Whether the states need `embed` to become numbers."""
    edges: Floats = NO_EDGES
    """Of the parts of the state."""
    own_edges: Floats = NO_EDGES
    """Of the user's features."""
    modes: Floats = NO_MODES
    places: Floats = NO_PLACES
    network: Network | None = None

    def features(self, given: Any) -> Features:
        parts = [given, Features((OwnEdges(self.own_edges),))] if self.given else []
        if self.embedded:
            return concatenate(*parts, self._of_embedded)
        monomials = dataclasses.replace(polynomial(self.degree).parts[0], takes_names=True)
        hinges = Builtin(self._blocks, takes_names=True)
        fitted = by_place(self.places), by_network(self.network)
        return concatenate(*parts, Features((monomials, near_edges(self.edges), by_mode(self.modes), *fitted, hinges)))

    def _blocks(self, low: Floats, high: Floats, parts: list[str]) -> list[Block]:
        names = [f"hinge {h}{power}" for power in ("", "^2") for h in range(self.hinges.shape[1])]
        return [Block(HINGES, names, [], self.hinges.ravel().tolist())] if names else []

    def _of_embedded(self, state: Any) -> Floats:
        row: Floats = self.at(embed(state, len(self.hinges) - 1)[None])[0]
        return row

    def at(self, points: Floats) -> Floats:
        """The constant, the coordinates unless the degree is 0, and the hinges: a row for each point."""
        y = np.maximum(self.hinges[0] + points @ self.hinges[1:], 0)
        return np.concatenate([np.ones((len(y), 1)), points[:, : None if self.degree else 0], y, y * y], axis=1)

    def is_compact(self) -> bool:
        """Whether it has few enough features for a direct search."""
        return self.hinges.shape[1] <= FEW_HINGES and count_features(self.modes) <= MOST_MONOMIALS and not self.network

    def describe(self) -> str:
        own = [f"degree {self.degree}"] if self.degree else []
        edges = len(self.edges) + len(self.own_edges)
        own += [counted(edges, "edge")] if edges else []
        own += [counted(count_modes(self.modes), "mode")] if len(self.modes) else []
        own += [counted(count_places(self.places), "place")] if len(self.places) else []
        own += [f"{self.hinges.shape[1]} hinges"] if self.hinges.shape[1] else []
        own += ["a network"] if self.network else []
        return ", ".join(["given", *own] if self.given else own) or "a constant"


def coordinates(states: Labels, model: Model, *, embedded: bool = False) -> tuple[Floats, bool]:
    """A row of numbers for each state, and whether that took `embed`, as it does if the states differ in form."""
    positions, shape = np.arange(len(states)), None if embedded else varying_shape(model)
    if isinstance(states, LatticeLabels) and not shape:
        return states.coordinates(positions).astype(float), embedded
    if not embedded:
        with contextlib.suppress(ValueError):
            return numbers_of(states, positions, shape, names=True), False
    return points_of(states.listed(positions))[0], True


def points_of(states: list[Any], width: int | None = None) -> tuple[Floats, bool]:
    """A row for each state, and whether any is more than a row of numbers. The width is by default the widest's."""
    with contextlib.suppress(ValueError):  # the states differ in form
        points = np.array(states)
        if points.dtype.kind in "biuf" and points.ndim <= 2 and points.size and width in (None, points[0].size):
            return points.astype(float, copy=False).reshape(len(states), -1), False
    listed = [state if isinstance(state, tuple) else (state,) for state in states]
    widest = max(1, *(len(list(_numbers(state))) for state in listed))
    points = np.array([embed(state, width or widest) for state in listed])
    flat = all(len(state) == points.shape[1] and all(isinstance(x, numbers.Real) for x in state) for state in listed)
    return points, not flat


def embed(state: Any, width: int) -> Floats:
    """The state's numbers, with a few bits of a hash for each part that is not one, cut or padded to the width."""
    own = list(_numbers(state))[:width]
    return np.array(own + [0.0] * (width - len(own)))


def _numbers(part: Any) -> Iterator[float]:
    if isinstance(part, numbers.Real | np.bool_):
        yield float(part)
    elif isinstance(part, tuple | frozenset):
        for item in part if isinstance(part, tuple) else sorted(part, key=repr):
            yield from _numbers(item)
    elif dataclasses.is_dataclass(part):
        yield from _numbers(tuple(getattr(part, field.name) for field in dataclasses.fields(part)))
    else:
        code = zlib.crc32(repr(part).encode())
        yield from (float(code >> bit & 1) for bit in range(_BITS))


def affordable_degree(points: Floats, wanted: int) -> int:
    """Lower, if that would take too many monomials."""
    parts = points.shape[1]
    return next((d for d in range(wanted, 1, -1) if math.comb(parts + d, d) <= MOST_MONOMIALS), 1)


def draw_hinges(points: Floats, weights: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Each bends at a state of the sample, and has a slope of one standard deviation."""
    d = points.shape[1]
    axes = np.eye(d)
    differences = (axes[rng.integers(d, size=d)] - axes) if d > 1 else axes
    plain = np.concatenate([axes, np.tri(d), np.tri(d).T, differences[differences.any(axis=1)]])
    chosen = plain[rng.integers(len(plain), size=count)]
    used = rng.random((count, d)) < rng.uniform(0.3, 1, (count, 1))
    mixed = rng.normal(size=(count, d)) * used + rng.uniform(0, 2, (count, 1)) * chosen
    slopes = np.where(rng.random((count, 1)) < _PLAIN_SHARE, chosen, mixed) * rng.choice([-1, 1], (count, 1))
    typical = points[rng.choice(len(points), max(count, 1000), p=weights / weights.sum())]
    spread = (typical @ slopes.T).std(axis=0)
    slopes /= np.where(spread > 0, spread, 1)[:, None]
    return np.vstack([-(typical[:count] * slopes).sum(axis=1), slopes.T])


def squares(points: Floats) -> Floats:
    """Hinges that bend at the least of each part, and of their sum. Within the sample they are simply its square."""
    slopes = np.c_[np.eye(points.shape[1]), np.ones(points.shape[1])]
    heights = points @ slopes
    spread = np.ptp(heights, axis=0)
    hinges: Floats = np.vstack([-heights.min(axis=0), slopes])[:, spread > 0] / spread[spread > 0]
    return hinges


def useful_hinges(hinges: Floats, coefficients: Floats, points: Floats, weights: Floats) -> Floats:
    """The hinges of a fit, whose `coefficients` end with theirs. Those come first that the others can least replace."""
    count = hinges.shape[1]
    if not count or len(hinges) != 1 + points.shape[1]:
        return np.empty((1 + points.shape[1], 0))
    heights = np.maximum(hinges[0] + points @ hinges[1:], 0)
    terms = heights * (coefficients[-2 * count : -count] + heights * coefficients[-count:])
    covariance = np.atleast_2d(np.cov(terms.T, aweights=weights, ddof=0))
    ridge = _RIDGE * covariance.diagonal() + _RIDGE**3 * (covariance.max() or 1)
    return hinges[:, np.argsort(np.linalg.inv(covariance + np.diag(ridge)).diagonal(), kind="stable")]
