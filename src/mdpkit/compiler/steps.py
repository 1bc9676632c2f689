"""A period in steps, as one `Dynamics`. Two steps in a row are a step, and so is the move onto a grid of reals.

Walking it goes through every path. Drawing an outcome goes through each step once, and so do the backups of `stages`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mdpkit.compiler.axes import neighbour
from mdpkit.compiler.outcomes import Chained, Dynamics, Walk, ignore, rescaled_walk, walk
from mdpkit.compiler.primitives import by_class, hashed, shared_with_users
from mdpkit.runtime.jit import inlinable_kernel, inlined

PATHS = 17
"""That stand for all in a thinned period. It must be prime; the quality of approximate policies rests on its size."""

_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_KEY_BITS = 2**53

Outcomes = Iterator[tuple[float, Any, float]]
Own = Callable[[Callable[..., Any]], Any]
"""`Runner.own`"""


class Several(Dynamics):
    """Two or more chance steps. Its `extra` are the two halves, each of them `Several` or a single step."""


class Thinned(Dynamics):
    """A period that has too many paths to walk, which is its `extra`."""


def chance_step(own: Own, before: Dynamics, function: Any, extra: tuple[Any, ...], like: Any) -> Dynamics:
    """From a function of `then`. It has no actions of its own, and ignores the one that it is given."""
    return _bare(before)._replace(like=like, transitions=own(_without_action), extra=(extra, function))


def with_any_action(own: Own, step: Dynamics) -> Dynamics:
    """A chance step as a model of its own, in which every state has one action."""
    return step._replace(actions=own(_any_action), action_args=(step.like_action,))


def onto_grid(own: Own, before: Dynamics, grid: Any, clip: bool) -> Dynamics:
    """With each next state shared among the points around it."""
    sharing = Dynamics(*_bare(before))._replace(transitions=own(_neighbours), extra=(grid, clip))
    return _pair(own, before, sharing, rescales=False)


def chained(own: Own, first: Dynamics, steps: Sequence[Dynamics]) -> Dynamics:
    """With these chance steps after it. `Several` come rescaled already."""
    return _pair(own, first, _balanced(own, steps), rescales=len(steps) == 1) if steps else first


def thinned(own: Own, whole: Dynamics) -> Dynamics:
    """With a few paths in place of all, spread evenly over each step's outcomes. Draws from it are exact."""
    return Thinned(*whole)._replace(transitions=own(_some_paths), extra=(_bare(whole),))


def _balanced(own: Own, steps: Sequence[Dynamics]) -> Dynamics:
    """A tree keeps the compiler's recursion shallow, and like branches are compiled once."""
    if len(steps) == 1:
        return steps[0]
    halves = _balanced(own, steps[: len(steps) // 2]), _balanced(own, steps[len(steps) // 2 :])
    return Several(*steps[-1])._replace(transitions=own(_all_paths), extra=halves)


def _pair(own: Own, first: Dynamics, second: Dynamics, *, rescales: bool) -> Dynamics:
    return Chained(*first)._replace(like=second.like, transitions=own(_both), extra=(_bare(first), second, rescales))


def _bare(dynamics: Dynamics) -> Dynamics:
    return dynamics._replace(actions=None, action_args=())


def _any_action(state: Any, like: Any) -> Iterator[Any]:
    yield like


def _without_action(state: Any, action: Any, extra: tuple[Any, ...], function: Any) -> Any:
    return function(state, *extra)  # to yield from it would take many times as long in compiled code


def _all_paths(state: Any, action: Any, first: Dynamics, second: Dynamics) -> Any:
    """As a list, since walks within walks would go deeper than the compiler can."""
    return _extend(second, _extend(first, [(1.0, state, 0.0)], action), action)


@shared_with_users
def _append(paths: Any, mass: float, probability: float, state: Any, reward: float, sign: float) -> Any:
    paths.append((probability, state, sign * reward))
    return paths


def _extend_by_one(step: Dynamics, paths: Any, action: Any) -> Any:
    forbidding = [(1.0, step.like, -step.sign * np.inf)]
    longer = forbidding[:0]
    for chance, state, paid in paths:
        if np.isinf(paid):
            return forbidding
        first = len(longer)
        found = walk(step, state, action, _append, longer, step.sign)
        if found.forbidden:
            return forbidding
        for i in range(first, len(longer)):
            probability, following, payoff = longer[i]
            longer[i] = chance * (probability / found.mass), following, paid + payoff
    return longer


def _extend_by_several(steps: Several, paths: Any, action: Any) -> Any:
    first, second = steps.extra
    return _extend(second, _extend(first, paths, action), action)


_extend = by_class({Several: _extend_by_several}, _extend_by_one, inline=False)


def _both(state: Any, action: Any, first: Dynamics, second: Dynamics, rescales: bool) -> Any:
    """For plain Python that records outcomes. `walk` does without it."""
    both = Chained(*first)._replace(extra=(first, second, rescales))
    return _extend_by_one(both, [(1.0, state, 0.0)], action)


def _neighbours(state: Any, action: Any, grid: Any, clip: bool) -> Outcomes:
    number, count = 0, 1
    while number < count:
        share, point, count = neighbour(grid, state, clip, number)
        yield share, point, 0.0
        number += 1


def _some_paths(state: Any, action: Any, whole: Dynamics) -> Outcomes:
    key = (hashed(state) & (_KEY_BITS - 1)) / _KEY_BITS  # the same for all actions, which are then compared fairly
    for path in range(PATHS):
        following, reward = _follow(whole, state, action, key, path)
        yield 1 / PATHS, following, whole.sign * reward


@inlined
def scrambled(x: Any) -> Any:
    """SplitMix64's output function (Steele, Lea and Flood, 2014)."""
    x = (x ^ (x >> np.uint64(30))) * _FIRST
    x = (x ^ (x >> np.uint64(27))) * _SECOND
    return x ^ (x >> np.uint64(31))


@inlinable_kernel
def _split(uniform: float) -> tuple[float, float]:
    """Two uniform numbers from one."""
    first = scrambled(np.uint64(uniform * _KEY_BITS) + _FIRST)
    second = scrambled(first + _SECOND)
    return np.int64(first >> np.uint64(11)) / _KEY_BITS, np.int64(second >> np.uint64(11)) / _KEY_BITS


def _follow_one(step: Dynamics, state: Any, action: Any, uniform: float, path: int) -> Any:
    if path:  # the paths are the points of a randomly shifted lattice, and path 0 is a plain draw
        stride = 1 + int(_split(uniform)[0] * (PATHS - 1))
        uniform = (uniform + path * stride % PATHS / PATHS) % 1.0
    found = rescaled_walk(step, state, action, ignore, 0, 0, uniform)
    return found.drawn, -np.inf if found.forbidden else found.drawn_reward


def _follow_both(both: Chained | Several, state: Any, action: Any, uniform: float, path: int) -> Any:
    first, second = both.extra[0], both.extra[1]
    uniform, other = _split(uniform)
    middle, reward = _follow_apart(first, state, action, uniform, path)
    if reward == -np.inf:
        return both.like, reward
    following, more = _follow_apart(second, middle, action, other, path)
    return following, reward + more


def _follow_whole(few: Thinned, state: Any, action: Any, uniform: float, path: int) -> Any:
    return _follow(few.extra[0], state, action, uniform, path)


_WAYS: dict[type, Any] = {Chained: _follow_both, Several: _follow_both, Thinned: _follow_whole}
_follow = by_class(_WAYS, _follow_one)
"""The last state and the reward of one path through the steps."""
_follow_apart = by_class(_WAYS, _follow_one, inline=False)


@shared_with_users
def draw_outcome(dynamics: Dynamics, state: Any, action: Any, uniform: float) -> tuple[Any, float]:
    """The next state and the reward that a uniform number picks."""
    following, reward = _follow(dynamics, state, action, uniform, np.int64(0))
    if reward == -np.inf:
        raise ValueError("a forbidden action")
    return following, reward


def _visit_all(
    dynamics: Dynamics, state: Any, action: Any, visit: Any, total: Any, context: Any, uniform: float
) -> Any:
    found = rescaled_walk(dynamics, state, action, visit, total, context, uniform)
    if found.forbidden:
        raise ValueError("a forbidden action")
    return found


def _visit_drawn(
    dynamics: Thinned, state: Any, action: Any, visit: Any, total: Any, context: Any, uniform: float
) -> Any:
    following, reward = draw_outcome(dynamics, state, action, uniform)
    return Walk(visit(total, 0.0, 1.0, following, reward, context), 1.0, 0.0, False, following, reward)


sample = by_class({Thinned: _visit_drawn}, _visit_all)
"""The walk of a period that is taken. Where the paths are thinned it visits the drawn one, so as to be unbiased."""
