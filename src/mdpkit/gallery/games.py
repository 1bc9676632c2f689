"""Tetris.

A column is an int whose bit y is set if the cell at height y is filled.
"""

import numbers
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mdpkit.model.arguments import check_setting
from mdpkit.model.functions import Model

Columns = tuple[int, ...]
Game = tuple[int, ...]
"""The columns from left to right, and then the piece to be placed."""

_PICTURES = ("####", "##/##", "###/.#.", ".##/##.", "##./.##", "###/#..", "###/..#")  # I, O, T, S, Z, L and J


class Shapes(NamedTuple):
    """By piece and number of clockwise quarter turns."""

    turns: np.ndarray
    """How many give different shapes."""
    width: np.ndarray
    height: np.ndarray
    columns: np.ndarray
    gaps: np.ndarray
    """The empty cells under each column."""

    @classmethod
    def of(cls, pictures: tuple[str, ...]) -> "Shapes":
        n = len(pictures)
        shapes = cls(*(np.zeros(size, np.int64) for size in (n, (n, 4), (n, 4), (n, 4, 4), (n, 4, 4))))
        for piece, picture in enumerate(pictures):
            cells = np.array([[cell == "#" for cell in row] for row in picture.split("/")])
            for turn in range(4):
                upward = np.rot90(cells, -turn)[::-1]
                shapes.height[piece, turn], shapes.width[piece, turn] = height, width = upward.shape
                shapes.columns[piece, turn, :width] = 2 ** np.arange(height) @ upward
                shapes.gaps[piece, turn, :width] = upward.argmax(axis=0)
            shapes.turns[piece] = len(np.unique(shapes.columns[piece], axis=0))
        return shapes


_SHAPES = Shapes.of(_PICTURES)


class Board(NamedTuple):
    height: int


def tetris(width: int = 10, height: int = 20, discount: float = 0.9995) -> Model:
    """Tetris, with a reward for each line cleared.

    The action is the piece's clockwise quarter turns and its leftmost column. It falls straight down, and must come to
    rest wholly inside the board, before any line is cleared. The game ends when it cannot. The seven pieces are equally
    likely, and the next one is not shown.

    Args:
        width: The number of columns.
        height: The number of rows.
        discount: For each step.

    Example:
        >>> len(mk.gallery.tetris(width=6, height=8).fields)
        7
    """
    for name, size in (("width", width), ("height", height)):
        check_setting(name, size, numbers.Integral, 2, "a whole number from 2 up")

    def actions(game: Game, p: Board) -> Iterator[tuple[int, int]]:
        piece = game[-1]
        for turn in range(_SHAPES.turns[piece]):
            for left in range(len(game) - _SHAPES.width[piece, turn]):
                if _landing(game, turn, left) + _SHAPES.height[piece, turn] <= p.height:
                    yield turn, left

    def transitions(game: Game, action: tuple[int, int], p: Board) -> Iterator[tuple[float, Game, int]]:
        columns, lines = _cleared(_placed(game, action[0], action[1]))
        for piece in range(7):
            yield 1 / 7, (*columns, piece), lines

    start = {(0,) * width + (piece,): 1 / 7 for piece in range(7)}
    fields = [*(f"column{x + 1}" for x in range(width)), "piece"]
    return Model(actions, transitions, start=start, fields=fields, params=Board(height), discount=discount)


def _landing(game: Game, turn: int, left: int) -> int:
    """The height at which the piece's lowest cell stops."""
    piece, landing = game[-1], 0
    for x in range(_SHAPES.width[piece, turn]):
        landing = max(landing, game[left + x].bit_length() - int(_SHAPES.gaps[piece, turn, x]))
    return landing


def _placed(game: Game, turn: int, left: int) -> Columns:
    columns, piece, landing = list(game[:-1]), game[-1], _landing(game, turn, left)
    for x in range(_SHAPES.width[piece, turn]):
        columns[left + x] |= int(_SHAPES.columns[piece, turn, x]) << landing
    return tuple(columns)


def _cleared(columns: Columns) -> tuple[Columns, int]:
    full = -1
    for column in columns:
        full &= column
    lines = full.bit_count()
    for _line in range(lines):
        below = (1 << full.bit_length() - 1) - 1  # the cells under the highest full line
        full &= below
        columns = tuple(column & below | column >> 1 & ~below for column in columns)
    return columns, lines


def tetris_features(game: Game) -> tuple[int, ...]:
    """Bertsekas and Ioffe's: the columns' heights, the steps between them, the greatest height, the holes, and 1.

    Args:
        game: A state of `tetris`: an int for each column, whose bits are its cells, and then the piece.

    Example:
        >>> mk.gallery.tetris_features((0b101, 0b1, 0))
        (3, 1, 2, 3, 1, 1)
    """
    columns = game[:-1]
    heights = tuple(column.bit_length() for column in columns)
    steps = tuple(abs(heights[x] - heights[x + 1]) for x in range(len(heights) - 1))
    holes = sum(heights) - sum(column.bit_count() for column in columns)
    return *heights, *steps, max(heights), holes, 1
