"""`sweep`: solve a model for each value of one or two settings."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mdpkit.criteria.problem import CriterionName
from mdpkit.errors import ModelError, blaming
from mdpkit.exact.solve import solve
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, frame_of, label_array, plain
from mdpkit.model.matching import LabelledValues
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import entries_of
from mdpkit.model.timeline import Models, gathered, places
from mdpkit.policy.base import Policy
from mdpkit.policy.table import TablePolicy
from mdpkit.results.solution import Solution
from mdpkit.results.times import SolutionByTime
from mdpkit.runtime.jit import Array, Ints

if TYPE_CHECKING:
    import polars as pl

FIGURES = ("value", "error_bound", "policy", "changed", "iterations")
"""The columns after the settings."""

_TIE = 1e-11  # of the largest Q-factor, for rounding; which changes are counted rests on it


class _Solved(NamedTuple):
    """What the next settings need of a solution."""

    policy: Policy
    number: int
    warm: "_Nearby | None"


def sweep(
    model: Models | Callable[..., Models],
    settings: Mapping[str, Iterable[Any]] | None = None,
    /,
    *,
    criterion: CriterionName | None = None,
    horizon: int | Iterable[int] | None = None,
    repeat: bool | None = None,
    tol: float | None = None,
    threads: int | None = None,
    **values: Iterable[Any],
) -> "pl.DataFrame":
    """The best value for each value of one or two settings, and where the policy changes. `plot` draws the frame.

    Each solve starts from the solution of a neighbouring setting. The frame has a column for each setting, and these:

        value         from the start or, without one, over all states alike; or the long-run average
        error_bound   on the value
        policy        a number, which stays the same between neighbouring settings for as long as the policy does
        changed       the states whose action differs from that at the setting before, and is not merely as good
        iterations    of the solve

    Args:
        model: A model or a list of them, whose `replace` takes the settings; or a function of them that returns one.
        settings: {name: values}, for a setting that is named like one of the next arguments.
        criterion, horizon, repeat, tol, threads: As for `solve`. Several horizons make a setting.
        **values: The values of each setting, in the order wanted. With two settings, all their pairs are solved.

    Example:
        >>> mk.sweep(mk.gallery.forest(ages=3), fire=[0.05, 0.1, 0.95])["policy"].to_list()
        [1, 1, 2]
    """
    horizons = {"horizon": horizon} if isinstance(horizon, Iterable) else {}
    axes = _checked({**(settings or {}), **values, **horizons})
    options: dict[str, Any] = {
        "criterion": criterion,
        "horizon": horizon,
        "repeat": repeat,
        "tol": tol,
        "threads": threads,
    }
    *_, last = axes.values()
    rows, solved, count = [], list[_Solved](), 0
    averaged = set()
    for index, point in enumerate(itertools.product(*axes.values())):
        setting = dict(zip(axes, point, strict=True))
        left = solved[-1:] if index % len(last) else []
        neighbours = [*left, *([solved[-len(last)]] if index >= len(last) else [])]
        solution = _solved(model, setting, neighbours[0].warm if neighbours else None, options)
        averaged.add(solution.criterion == "average")
        if len(averaged) > 1:
            raise ValueError("Some of the settings give a long-run average, and others a value. Sweep them apart.")
        changes = [_changes(solution, own.policy) for own in neighbours]
        same = [own.number for own, changed in zip(neighbours, changes, strict=True) if not changed]
        count += not same
        number = same[0] if same else count
        if index % len(last) > 1:  # only the first of a row, and the latest, are started from
            solved[-1] = solved[-1]._replace(warm=None)
        warm = None if solution.horizon is not None or isinstance(solution, SolutionByTime) else _Nearby(solution)
        solved = [*solved, _Solved(solution.bare(), number, warm)][-len(last) :]
        value = float(solution.value.mean()) if solution.mdp.start is None else solution.start_value
        rows.append((*point, value, solution.error_bound, number, changes[0] if changes else 0, solution.iterations))
    return frame_of(dict(zip((*axes, *FIGURES), map(_column, zip(*rows, strict=True)), strict=True)))


def _column(cells: tuple[Any, ...]) -> Array:
    """Labels keep 2 apart from 2.0, but a setting with both kinds of number is a quantity."""
    return np.array(cells, float) if set(map(type, cells)) == {int, float} else label_array(cells)


def _checked(given: Mapping[str, Any]) -> dict[str, list[Any]]:
    if len(given) not in (1, 2):
        raise ValueError(f"A sweep takes one or two settings, as in cost=[1, 2, 5]; got {len(given)}.")
    axes = {}
    for name, values in given.items():
        if name in FIGURES:
            raise ValueError(f"The frame has a column {name!r} of its own. Sweep a function that renames the setting.")
        listed = [] if isinstance(values, str | Mapping) or not isinstance(values, Iterable) else list(values)
        if not listed:
            raise ValueError(f"The setting {name!r} is {values!r}. Give a list of its values.")
        axes[name] = [plain(value) if isinstance(value, np.generic) else value for value in listed]
    return axes


def _solved(model: Any, setting: dict[str, Any], warm: Any, options: dict[str, Any]) -> Solution:
    place = "With " + " and ".join(f"{name} = {value!r}" for name, value in setting.items())
    if isinstance(options["horizon"], Iterable):
        options = options | {"horizon": setting.pop("horizon")}
    try:
        if callable(model):
            with blaming("In the function of the settings"):
                own = model(**setting)
        elif isinstance(model, list | tuple):
            own = [_replaced(each, setting) for each in model]
        else:
            own = _replaced(model, setting)
        return solve(own, initial=warm, **options)
    except ModelError as error:
        raise type(error)(f"{place}: {error}") from error


def _replaced(model: Any, setting: dict[str, Any]) -> Model | MDP:
    if not isinstance(model, Model | MDP):
        raise TypeError(f"sweep takes a model, or a function that returns one, not a {type(model).__name__}.")
    if isinstance(model, MDP) and (unknown := setting.keys() - {"discount", "interest", "start"}):
        raise ModelError(
            f"A stored model has no setting {min(unknown)!r}. Sweep its discount, or a function that builds the model."
        )
    return model.replace(**setting)


class _Nearby(LabelledValues):
    """Values to start from, for a model that may have other states."""

    def __init__(self, solution: Solution) -> None:
        states = solution.mdp.state_labels
        values = solution.warm_start().values_for(states, "initial")
        super().__init__(states, np.where(np.isfinite(values), values, 0.0), solution.sense)

    def values_for(self, states: Labels, name: str) -> Any:
        return gathered(self.values, places(states, self.states), float(self.values.mean()))


def _changes(solution: Solution, before: Policy) -> int:
    """Among the states that both have. Over time, a state counts once for each time at which its action differs."""
    now = solution.bare()
    times = solution.times if isinstance(solution, SolutionByTime) else solution.horizon
    if times is not None:
        common = min(times, getattr(before, "horizon", times))
        return sum(len(_differing(now.at_time(time), before.at_time(time))[0]) for time in range(common))
    assert isinstance(before, TablePolicy)
    states, codes = _differing(now, before)
    mdp = solution.mdp
    if not (len(states) and isinstance(mdp, MDP)) or solution.criterion == "total":
        return len(states)
    # The earlier action may be as good as the new one. A total's Q-factors cannot tell, since waiting for ever ties.
    pairs, owner = entries_of(mdp.first_pair, states)
    with np.errstate(invalid="ignore"):
        q = solution.q_in(mdp)[pairs]
        was = _renamed(before.actions, mdp.action_labels)[codes]
        new = _renamed(solution.table.actions, mdp.action_labels)[solution.table.likeliest[states]]
        best = q[mdp.action_code[pairs] == new[owner]]
        kept = np.flatnonzero(mdp.action_code[pairs] == was[owner])
        error = solution.loss_bound * (mdp.clock.amount if mdp.clock else 1.0)
        tie = error + _TIE * np.abs(best).max(where=np.isfinite(best), initial=0)
        gap = np.abs(q[kept] - best[owner[kept]])
    return len(states) - int(np.count_nonzero(~(gap > tie)))


def _renamed(actions: Labels, among: Labels) -> Ints:
    return np.arange(len(among)) if actions is among else among.positions(actions.array)


def _differing(now: Any, before: Any) -> tuple[Ints, Ints]:
    """The states of one table in which both act, but differently; and the other's action codes there."""
    earlier = gathered(before.likeliest, places(now.states, before.states), -1)
    renamed = _renamed(before.actions, now.actions)
    states = np.flatnonzero((earlier >= 0) & now.acting & (np.r_[renamed, -1][earlier] != now.likeliest))
    return states, earlier[states]
