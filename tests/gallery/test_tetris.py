"""Tetris, against rules written afresh on sets of cells."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import mdpkit as mk
from mdpkit.gallery import tetris, tetris_features

PIECES = [  # as (x, y), with y upwards
    {(0, 0), (1, 0), (2, 0), (3, 0)},
    {(0, 0), (1, 0), (0, 1), (1, 1)},
    {(0, 1), (1, 1), (2, 1), (1, 0)},
    {(0, 0), (1, 0), (1, 1), (2, 1)},
    {(0, 1), (1, 1), (1, 0), (2, 0)},
    {(0, 1), (1, 1), (2, 1), (0, 0)},
    {(0, 1), (1, 1), (2, 1), (2, 0)},
]


def turns_of(shape):
    turns = []
    while shape not in turns:
        turns.append(shape)
        shape = {(y, max(x for x, _ in shape) - x) for x, y in shape}
    return turns


def moves(cells, piece, width, height):
    """{(turn, left): (cells, lines)}"""
    found = {}
    for turn, shape in enumerate(turns_of(PIECES[piece])):
        for left in range(width - max(x for x, _ in shape)):
            fallen = {(x + left, y + height) for x, y in shape}
            while all(y > 0 and (x, y - 1) not in cells for x, y in fallen):
                fallen = {(x, y - 1) for x, y in fallen}
            if all(y < height for _, y in fallen):
                filled = cells | fallen
                full = [y for y in range(height) if all((x, y) in filled for x in range(width))]
                found[turn, left] = {(x, y - sum(f < y for f in full)) for x, y in filled if y not in full}, len(full)
    return found


def state_of(cells, piece, width):
    return *(sum(2**y for x, y in cells if x == column) for column in range(width)), piece


def cells_of(state):
    return {(x, y) for x, column in enumerate(state[:-1]) for y in range(20) if column >> y & 1}


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.sampled_from([(10, 20), (4, 6), (5, 8)]))
def test_rules_and_features(seed, size):
    rng, (width, height) = np.random.default_rng(seed), size
    top, well, piece = int(rng.integers(height + 1)), rng.integers(width), int(rng.integers(7))
    cells = {(x, y) for x in range(width) for y in range(top) if x != well and rng.random() < 0.93}
    model, state, expected = tetris(*size), state_of(cells, piece, width), moves(cells, piece, *size)
    assert list(model.actions(state, model.params)) == list(expected)
    for action, (after, lines) in expected.items():
        outcomes = [(1 / 7, state_of(after, following, width), lines) for following in range(7)]
        assert list(model.transitions(state, action, model.params)) == outcomes
    heights = [max((y + 1 for x, y in cells if x == column), default=0) for column in range(width)]
    holes = sum((x, y) not in cells for x in range(width) for y in range(heights[x]))
    assert tetris_features(state) == (*heights, *np.abs(np.diff(heights)), max(heights), holes, 1)


def test_an_empty_board_has_the_known_162_placements():
    model = tetris()
    counts = [len(list(model.actions((0,) * 10 + (piece,), model.params))) for piece in range(7)]
    assert counts == [17, 9, 34, 17, 17, 34, 34]


@pytest.mark.usefixtures("compiled")
def test_a_trained_player_plays_by_the_rules_and_improves():
    model = tetris(height=10, discount=0.99)
    fit = mk.resample(model, tetris_features, None, 10, 3000, 0, slack=0.003, criterion="total", runs=100)
    assert fit.simulate(runs=100, criterion="total").mean > 5 * fit.rounds[0].score > 0
    games = fit.simulate(runs=3, criterion="total", trajectories=True)
    for game in games.trajectories.partition_by("run"):
        cells = set()
        for _, _, *state, turn, left, reward in game.rows():
            assert cells_of(state) == cells
            cells, lines = moves(cells, state[-1], 10, 10)[turn, left]
            assert reward == lines
        assert not all(moves(cells, piece, 10, 10) for piece in range(7))


def test_a_small_board_is_solved_exactly():
    mdp = mk.tabulate(tetris(3, 4, 0.9))
    states = list(map(tuple, mdp.states.tolist()))
    number = {state: i for i, state in enumerate(states)}
    pairs = [
        (i, lines, [number[state_of(after, piece, 3)] for piece in range(7)])
        for i, state in enumerate(states)
        for after, lines in moves(cells_of(state), state[-1], 3, 4).values()
    ]
    owner, reward, successors = map(np.array, zip(*pairs, strict=True))
    value = np.zeros(len(states))
    for _ in range(200):
        np.maximum.at(value, owner, reward + 0.9 * value[successors].mean(axis=1))
    assert_allclose(mk.solve(mdp).value, value, atol=2e-6)


@pytest.mark.usefixtures("compiled")
def test_compiled_code_counts_bits_as_python_does():
    numbers = [0, 1, -1, 6, -8, 2**40 + 1, 2**62, -(2**62) - 5]
    model = mk.Model(
        lambda s: [0],
        lambda s, a: [(1.0, s, 100.0 * s.bit_length() + s.bit_count())],
        start=dict.fromkeys(numbers, 1 / 8),
        discount=0.5,
    )
    assert_array_equal(mk.tabulate(model).payoffs, [100 * n.bit_length() + n.bit_count() for n in sorted(numbers)])
