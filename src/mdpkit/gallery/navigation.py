"""Where to go next."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mdpkit.model.functions import Model
from mdpkit.runtime.jit import Array

Place = tuple[int, int]


class Location(NamedTuple):
    sites: int


def location(sites: int = 10, discount: float = 0.98) -> Model:
    """Move a trailer of supplies after a wandering repairman (Rosenthal, White and Young, as in Bertsekas and Yu).

    The state is the repairman's site and the trailer's, from 1, and the action the trailer's next site.

    Args:
        sites: The number of sites, which lie on a line.
        discount: For each step.

    Example:
        >>> mk.tabulate(mk.gallery.location(sites=3)).n_states
        9
    """

    def actions(state: Place, p: Location) -> range:
        return range(1, p.sites + 1)

    def transitions(state: Place, target: int, p: Location) -> Iterator[tuple[float, Place, float]]:
        repairman, trailer = state
        cost = abs(repairman - trailer) + abs(trailer - target) / 2
        if repairman == p.sites:
            yield 0.75, (1, target), cost
            yield 0.25, (p.sites, target), cost
        else:
            for site in range(repairman, p.sites + 1):
                yield 1 / (p.sites - repairman + 1), (site, target), cost

    grid, fields = (range(1, sites + 1),) * 2, ["repairman", "trailer"]
    params = Location(sites)
    return Model(
        actions, transitions, start=(1, 1), grid=grid, fields=fields, params=params, discount=discount, sense="min"
    )


class Maze(NamedTuple):
    wall: Array
    goal: Place
    slip: float


HEADINGS = ((-1, 0), (0, 1), (1, 0), (0, -1))


def maze(side: int = 100, walls: float = 0.2, slip: float = 0.2, seed: int = 0, discount: float = 0.999) -> Model:
    """Find the goal in a square with random walls, at a reward of -1 a step.

    Actions 0 to 3 head north, east, south and west. With probability `slip` a step goes to one side instead.
    The start is the furthest cell that the walls do not cut off.

    Args:
        side: The number of cells along a side.
        walls: The chance that a cell is a wall.
        slip: The chance that a step goes to one side.
        seed: Settles the walls.
        discount: For each step.

    Example:
        >>> mk.tabulate(mk.gallery.maze(side=5)).n_states
        25
    """

    def actions(cell: Place, p: Maze) -> range:
        return range(0 if cell == p.goal else 4)

    def transitions(cell: Place, heading: int, p: Maze) -> Iterator[tuple[float, Place, float]]:
        yield 1 - p.slip, _step(cell, heading, p.wall), -1.0
        yield p.slip / 2, _step(cell, (heading + 3) % 4, p.wall), -1.0
        yield p.slip / 2, _step(cell, (heading + 1) % 4, p.wall), -1.0

    from scipy import ndimage

    wall, goal = np.random.default_rng(seed).random((side, side)) < walls, (side // 3, 2 * side // 3)
    wall[goal] = False
    regions = ndimage.label(~wall)[0]
    start = tuple(max(np.argwhere(regions == regions[goal]).tolist(), key=lambda cell: math.dist(cell, goal)))
    params, fields = Maze(wall, goal, slip), ["row", "column"]
    return Model(actions, transitions, start=start, grid=(side, side), fields=fields, params=params, discount=discount)


def _step(cell: Place, heading: int, wall: Array) -> Place:
    row, column = cell[0] + HEADINGS[heading][0], cell[1] + HEADINGS[heading][1]
    is_open = 0 <= row < len(wall) and 0 <= column < len(wall) and not wall[row, column]
    return (row, column) if is_open else cell
