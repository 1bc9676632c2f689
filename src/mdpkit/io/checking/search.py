"""Look at a `Model`'s states in plain Python, within a budget, and list the faulty ones."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from mdpkit.compiler.diagnose import actions_at, check_state, outcomes_of, paths_per_outcome
from mdpkit.compiler.tabulate import start_of
from mdpkit.errors import ModelError
from mdpkit.io.checking.report import Findings
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, plain
from mdpkit.model.terms import signed, start_distribution

# The search's budget. Only speed, and how much of a large model is seen, rest on these.
_MOST_STATES = 50_000
_MOST_OUTCOMES = 500_000
_MOST_FOLLOWED = 256  # states after each step of a period
_SMALL_GRID = 1000  # states, which are then searched in order


def search(model: Model, found: Findings) -> None:
    grid = None if model.grid is None else model.grid_labels()
    queue = list(model.starts()[0]) if grid is None else _sample(grid)
    seen = set(queue)
    done = n_pairs = work = 0
    edges: list[tuple[Any, Any]] = []
    while done < min(len(queue), _MOST_STATES) and work < _MOST_OUTCOMES:
        state = queue[done]
        pairs = list(itertools.islice(_pairs(model, state), _MOST_OUTCOMES + 1))
        if len(pairs) > _MOST_OUTCOMES:
            break
        try:
            check_state(model, state, grid, _MOST_FOLLOWED)
        except ModelError as error:
            found.add_one("faulty states", str(error))
        for n_outcomes, successors in pairs:
            work += 1 + n_outcomes * (1 + len(model.then))
            n_pairs += bool(successors)
            edges += [(state, successor) for successor in successors]
            if grid is None:
                queue += [successor for successor in successors if successor not in seen]
                seen.update(successors)
        done += 1

    n_states = len(queue if grid is None else grid)
    scale = n_states / max(done, 1) if grid is not None else 1
    found.measure(n_states, round(scale * n_pairs), round(scale * len(edges)), complete=done == n_states)
    if is_sampled := paths_per_outcome(model) > _MOST_FOLLOWED:
        found.note("A period has many paths through its steps. Only some were followed, so the model may be larger.")
    if done < n_states:
        size = "The model is at least this large, and may have no end" if grid is None else "The size is estimated"
        found.note(f"The search stopped after {done:,} states. {size}.")
    elif grid is not None and not is_sampled:
        inside = [(grid.position(state), grid.position(to)) for state, to in edges if to in grid]
        source, target = np.array(inside, np.int64).reshape(-1, 2).T
        found.note_strays(grid, source, target, start_distribution(start_of(model), grid, normalize=True))


def _sample(grid: Labels) -> list[Any]:
    """All of a small grid in order. Of a large one, the two ends, where faults gather, and then states at random."""
    n = len(grid)
    drawn = np.random.default_rng(0).choice(n, min(n, _MOST_STATES), replace=False)
    return [plain(grid[i]) for i in (range(n) if n <= _SMALL_GRID else dict.fromkeys([0, n - 1, *drawn.tolist()]))]


def _pairs(model: Model, state: Any) -> Iterator[tuple[int, list[Any]]]:
    """Each action's number of outcomes and its distinct successors, as far as they make sense; `check_state` judges."""
    with contextlib.suppress(ModelError):
        for action in actions_at(model, state):
            outcomes: list[Any] = []
            successors: dict[Any, None] = {}
            with contextlib.suppress(TypeError, ValueError, IndexError):
                outcomes = outcomes_of(model, state, action, _MOST_FOLLOWED)
                for probability, following, payoff in outcomes:
                    if probability > 0 and signed(payoff, model.sense) == -np.inf:
                        successors.clear()
                        break
                    if probability > 0:
                        successors[following] = None
            yield len(outcomes), list(successors)
