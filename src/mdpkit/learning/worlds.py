"""Processes that are run an episode at a time: a Gymnasium environment, a `Sampler`, or a model."""

import abc
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.diagnose import check_state
from mdpkit.compiler.outcomes import ignore, walk
from mdpkit.compiler.runner import PlainRunner
from mdpkit.compiler.steps import draw_outcome
from mdpkit.compiler.thinning import walkable
from mdpkit.errors import ModelError, blaming
from mdpkit.model.functions import Model
from mdpkit.model.labels import plain
from mdpkit.model.mdp import MDP
from mdpkit.model.sampler import Sampler
from mdpkit.model.terms import Sense, signed

MOST_ACTIONS = 1000
"""Each has weights of its own, and needs samples of its own. It only guards time and memory."""

# Only the quality of the policy rests on these.
_LEVELS_ALONE, _LEVELS_EACH = 5, 3  # of a real-valued action; and of each part, if it has several
_HORIZONS = 4  # times 1/(1 - α), after which an episode is cut off
_USUAL_LIMIT = 1000  # steps, within which an environment is left to end its own episodes


class Transition(NamedTuple):
    state: Any
    payoff: float
    terminated: bool
    truncated: bool


class World(abc.ABC):
    """States and actions are hashable labels."""

    discount: float
    sense: Sense = "max"
    shown: Any
    """The present state, as the user's own policy expects it."""

    @property
    def longest_episode(self) -> int:
        return math.ceil(_HORIZONS / (1 - self.discount))

    @abc.abstractmethod
    def actions(self, state: Any) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def reset(self, seed: int | None) -> Any:
        """The first state. The same seed gives the same random numbers."""

    @abc.abstractmethod
    def step(self, action: Any) -> Transition: ...

    def label(self, action: Any) -> Any:
        """Of an action that the user's own policy took."""
        return plain(action)


def state_of(observation: Any) -> Any:
    """An observation as a label: arrays and dicts become tuples."""
    if isinstance(observation, np.ndarray) and observation.ndim:
        return tuple(observation.ravel().tolist())
    if isinstance(observation, Mapping):
        return tuple(state_of(observation[key]) for key in sorted(observation))
    if type(observation) in (tuple, list):
        return tuple(map(state_of, observation))
    return plain(observation)


class ArrayForm(NamedTuple):
    """Of the actions of an environment that takes arrays."""

    shape: tuple[int, ...]
    dtype: str

    def of(self, action: Any) -> Any:
        return np.array(action, self.dtype).reshape(self.shape)


class Environment(World):
    def __init__(self, env: Any, discount: float) -> None:
        if hasattr(env, "num_envs"):
            raise ModelError("learn takes one environment, not a vector of them. Make it with gymnasium.make.")
        self.env, self.discount = env, discount
        space = env.action_space
        self._actions = _actions_in(space)
        self.form = ArrayForm(space.shape, str(space.dtype)) if isinstance(self._actions[0], tuple) else None

    @property
    def is_finite(self) -> bool:
        return self.form is None and _is_discrete(self.env.observation_space)

    @property
    def longest_episode(self) -> int:
        limit = getattr(getattr(self.env, "spec", None), "max_episode_steps", None)
        return limit or max(_USUAL_LIMIT, super().longest_episode)

    def actions(self, state: Any) -> tuple[Any, ...]:
        return self._actions

    def reset(self, seed: int | None) -> Any:
        self.shown = self.env.reset(seed=seed)[0]
        return state_of(self.shown)

    def step(self, action: Any) -> Transition:
        self.shown, reward, terminated, truncated, _ = self.env.step(self.form.of(action) if self.form else action)
        payoff = float(np.asarray(reward).item())  # one worked out from arrays is often an array of one number
        return Transition(state_of(self.shown), payoff, bool(terminated), bool(truncated))

    def label(self, action: Any) -> Any:
        if self.form is None:
            return plain(action)
        return self._actions[int(np.abs(np.array(self._actions) - np.ravel(action)).sum(axis=1).argmin())]


def _is_discrete(space: Any) -> bool:
    if hasattr(space, "spaces"):
        return all(map(_is_discrete, space.spaces.values() if isinstance(space.spaces, Mapping) else space.spaces))
    return hasattr(space, "n") or hasattr(space, "nvec")


def _actions_in(space: Any) -> tuple[Any, ...]:
    """All of a discrete space, or a grid over a `Box`."""
    kind = {base.__name__ for base in type(space).__mro__}
    axes: list[Iterable[Any]]
    if "Discrete" in kind:
        return tuple(range(int(space.start), int(space.start + space.n)))
    if "MultiDiscrete" in kind:
        axes = [range(first, first + n) for first, n in zip(space.start.flat, space.nvec.flat, strict=True)]
    elif "MultiBinary" in kind:
        axes = [range(2)] * math.prod(space.shape)
    elif "Box" in kind and space.is_bounded():
        levels = _LEVELS_ALONE if space.low.size == 1 else _LEVELS_EACH
        grid = np.linspace(space.low.ravel(), space.high.ravel(), levels).astype(space.dtype)
        axes = [np.unique(axis).tolist() for axis in grid.T]
    else:
        raise ModelError(f"learn needs discrete actions or a bounded Box, not {space}. Wrap the environment.")
    actions = tuple(itertools.islice(itertools.product(*axes), MOST_ACTIONS + 1))
    if len(actions) > MOST_ACTIONS:
        raise ModelError(f"{space} makes more than {MOST_ACTIONS:,} actions. Wrap the environment to offer fewer.")
    return actions


class SampledWorld(World):
    def __init__(self, sampler: Sampler, starts: tuple[list[Any], Any] | None = None) -> None:
        """`starts` are states and their probabilities, in place of the sampler's one."""
        self.sampler, self.discount, self.sense = sampler, float(sampler.discount), sampler.sense
        self._starts = starts or ([sampler.start], None)
        self._rng = np.random.default_rng(0)

    def actions(self, state: Any) -> tuple[Any, ...]:
        try:
            return tuple(map(plain, self.sampler.actions(state)))
        except Exception:
            with blaming(f"State {state!r}, in actions()"):
                raise

    def reset(self, seed: int | None) -> Any:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        states, chances = self._starts
        start = states[self._rng.choice(len(states), p=chances) if len(states) > 1 else 0]
        self.shown = start.copy() if isinstance(start, np.ndarray) else start  # sample() may change it in place
        return state_of(self.shown)

    def step(self, action: Any) -> Transition:
        self.shown, payoff = sampled(self.sampler, self.shown, action, self._rng)
        return Transition(state_of(self.shown), payoff, False, False)


def sampled(sampler: Sampler, state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float]:
    try:
        following, payoff = sampler.sample(state, action, rng)
        return following, float(payoff)
    except Exception:
        with blaming(f"State {state!r}, action {action!r}, in sample(), which must return (next state, payoff)"):
            raise


def actions_of(model: Model | MDP) -> Any:
    """A function from a state to its feasible actions."""
    if isinstance(model, MDP):

        def listed(state: Any) -> list[Any]:
            i = model.state_labels.position(state)
            return model.action_labels.listed(model.action_code[model.first_pair[i] : model.first_pair[i + 1]])

        return listed
    dynamics = PlainRunner(walkable(model)).dynamics

    def feasible(state: Any) -> list[Any]:
        with _diagnosed(model, state):
            offered = dynamics.actions(state, *dynamics.action_args)
            return [action for action in offered if not walk(dynamics, state, action, ignore, 0, 0).forbidden]

    return feasible


@contextlib.contextmanager
def _diagnosed(model: Model, state: Any) -> Iterator[None]:
    try:
        yield
    except Exception:
        check_state(model, state)
        raise


def world_of(model: Model | MDP) -> SampledWorld:
    """A terminal state's worth is paid on arrival."""
    if isinstance(model, MDP):
        return _stored_world(model)
    ends, dynamics = model.ends(), PlainRunner(model).dynamics

    def sample(state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float]:
        with _diagnosed(model, state):
            following, reward = draw_outcome(dynamics, state, action, rng.random())
        return following, dynamics.sign * reward + model.discount * ends.get(following, 0.0)

    terms: dict[str, Any] = {"start": model.some_state(), "discount": model.discount, "sense": model.sense}
    starts = model.starts() if model.start is not None else _spread_over(model)
    return SampledWorld(Sampler(actions_of(model), sample, **terms), starts)


def _spread_over(model: Model, count: int = 1000) -> tuple[list[Any], None]:
    rng = np.random.default_rng(0)
    states = zip(*([axis[i] for i in rng.integers(len(axis), size=count)] for axis in model.axes()), strict=True)
    return [state if isinstance(model.some_state(), tuple) else state[0] for state in states], None


def _stored_world(mdp: MDP) -> SampledWorld:
    states, rows, actions = mdp.state_labels, mdp.stored().rows, actions_of(mdp)

    def sample(state: Any, action: Any, rng: np.random.Generator) -> tuple[Any, float]:
        pair = mdp.first_pair[states.position(state)] + actions(state).index(action)
        own = slice(rows.first[pair], rows.first[pair + 1])
        chances = rows.probability[own].cumsum()
        following = rows.successor[own][chances.searchsorted(rng.random() * chances[-1], side="right")]
        return states[following], signed(mdp.reward[pair] + mdp.discount * mdp.terminal_reward[following], mdp.sense)

    start = ~mdp.terminal if mdp.start is None else mdp.start
    possible = np.flatnonzero(start)
    sampler = Sampler(actions, sample, start=states[0], discount=mdp.discount, sense=mdp.sense)
    return SampledWorld(sampler, (states.listed(possible), start[possible] / start.sum()))
