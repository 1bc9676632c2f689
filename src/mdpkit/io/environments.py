"""Stored models from Gymnasium's toy-text environments, which publish their table as `P`; and the reverse."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from mdpkit.compiler.states import states_of
from mdpkit.errors import ModelError, TooLargeError
from mdpkit.model.arguments import check_count, check_model
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import subset
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import Start, Terminal, terminal_states
from mdpkit.policy.reading import stored
from mdpkit.results.shapes import used_actions
from mdpkit.runtime.jit import Array
from mdpkit.tables.endings import with_endings
from mdpkit.tables.table import Table

if TYPE_CHECKING:
    import gymnasium

_FORM = "P[state][action] = [(probability, next state, reward, terminated), ...], with states and actions from 0 up"
_ANYWAY = "To solve the bare table anyway, pass env.unwrapped.P."
_ONLOOKERS = {
    "Autoreset",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}
"""Gymnasium's wrappers that leave observations, actions, rewards and termination as they are."""


def from_gymnasium(
    env: "gymnasium.Env[Any, Any] | str | Mapping[int, Any]",
    *,
    discount: float,
    terminal: Terminal | None = None,
    start: Start | None = None,
    normalize: bool = False,
) -> MDP:
    """A checked model from a toy-text environment. One that may depart from its table `P` is refused.

    The n states keep their numbers. Nothing is earned after a terminated transition. If one leads to a state that has
    payoffs of its own, as in Taxi and CliffWalking, the model gets one more state, n, for the end. A time limit is
    ignored: solve with `horizon=` for it.

    Args:
        env: The environment, its id, or its table `P`.
        discount: From 0 to 1.
        terminal: Further states where the process ends: one, several, a mask, or {state: worth}.
        start: A state, {state: probability}, or a probability for each state. By default, the environment's own.
        normalize: Whether to rescale each pair's probabilities so that they sum to 1.

    Example:
        >>> round(mk.solve(mk.from_gymnasium("FrozenLake-v1", discount=1)).start_value, 4)
        0.8235
    """
    if isinstance(env, str):
        with _made(env) as made:
            return from_gymnasium(made, discount=discount, terminal=terminal, start=start, normalize=normalize)
    table, terminated = _table(env if isinstance(env, Mapping) else _faithful_table(env))
    if start is None and not isinstance(env, Mapping):
        start = _own_start(env)
    over = np.zeros(len(table.states), bool)  # where every action ends the episode for nothing, as in a hole
    over[table.state] = True
    over[table.state[~terminated | (table.payoff != 0)]] = False
    named, values = terminal_states(terminal, table.states)
    worth = dict.fromkeys(np.flatnonzero(over).tolist(), 0.0) | dict(zip(named.tolist(), values.tolist(), strict=True))
    return with_endings(table, terminated, worth, discount=discount, start=start, normalize=normalize)


def _gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError:
        raise ModelError("Making an environment needs Gymnasium. Install it: pip install gymnasium.") from None
    return gymnasium


def _made(name: str) -> Any:
    gymnasium = _gymnasium()
    try:
        return gymnasium.make(name)
    except (gymnasium.error.Error, ImportError) as error:
        raise ModelError(f"Gymnasium cannot make {name!r}: {error}") from None


def _faithful_table(env: Any) -> Any:
    """The table, unless the environment is known to behave otherwise."""
    if not hasattr(env, "unwrapped"):
        raise ModelError(f"from_gymnasium takes an environment, its id or its table P, not a {type(env).__name__}.")
    core, name = env.unwrapped, type(env.unwrapped).__name__
    if not hasattr(core, "P"):
        raise ModelError(
            f"{name} has no table of transitions, env.unwrapped.P. Sample it with mk.learn, or write it as a mk.Model."
        )
    while env is not core:
        is_gymnasiums = type(env).__module__.startswith("gymnasium.") and not vars(env).keys() & {"step", "reset"}
        if not (is_gymnasiums and type(env).__name__ in _ONLOOKERS):
            raise ModelError(
                f"The wrapper {type(env).__name__} may change the start, rewards, observations or actions, which "
                f"the table of {name} does not show. Sample the environment with mk.learn. {_ANYWAY}"
            )
        env = env.env
    if getattr(core, "fickle_passenger", False):
        raise ModelError(
            "Taxi's table leaves out the fickle passenger, whose change of mind depends on more than the state. "
            "Make the environment with fickle_passenger=False."
        )
    if _overrides(core, "step"):
        raise ModelError(f"{name} overrides step, so the table that it inherits may not describe it. {_ANYWAY}")
    return core.P


def _own_start(env: Any) -> Any:
    core = env.unwrapped
    start = getattr(core, "initial_state_distrib", None)
    if start is not None and _overrides(core, "reset"):
        raise ModelError(
            f"{type(core).__name__} overrides reset, so the start that it inherits may not be its own. "
            "Give its start in start=."
        )
    return start


def _overrides(core: Any, method: str) -> bool:
    """Whether the object or its class replaces another environment's version of a method."""
    owners = [owner for owner in (core, *type(core).__mro__) if method in vars(owner)]
    return sum(owner is core or owner.__module__ != "gymnasium.core" for owner in owners) > 1


def _table(P: Any) -> tuple[Table, Array]:
    """The transitions, and which of them terminate."""
    try:
        rows = [
            (state, action, *outcome)
            for state in range(len(P))
            for action in (P[state] if isinstance(P[state], Mapping) else range(len(P[state])))
            for outcome in P[state][action]
        ]
        state, action, probability, following, reward, terminated = map(np.array, zip(*rows, strict=True))
        action, following = (column.astype(np.int64, casting="same_kind") for column in (action, following))
        probability, reward = probability.astype(float), reward.astype(float)
    except (LookupError, TypeError, ValueError):
        raise ModelError(f"The environment's table has another form than {_FORM}.") from None
    outside = (following < 0) | (following >= len(P)) | (action < 0)
    if outside.any():
        row = outside.argmax()
        raise ModelError(f"P[{state[row]}][{action[row]}] leads to state {following[row]}. Give {_FORM}.")
    states, actions = Labels("state", len(P)), Labels("action", int(action.max()) + 1)
    place = "The environment's table"
    table = Table(states, actions, state, action, following, probability, reward, sense="max", locate=lambda _: place)
    return table, terminated.astype(bool)


def to_gymnasium(
    model: Model | MDP,
    *,
    observe: Literal["position", "state"] = "position",
    actions: Iterable[Any] | None = None,
    max_steps: int | None = None,
) -> "gymnasium.Env[Any, Any]":
    """A model as a Gymnasium environment, whose rewards are the transitions' own payoffs, or minus their costs.

    Action i is `env.unwrapped.actions[i]`. The info has the "state" and its "action_mask", which `action_masks()` gives
    too. An action that is not feasible is replaced by the first that is, and the info's "action" is the one taken. The
    step into a terminal state also pays its worth, discounted, so that discounted returns estimate the model's values.
    A model from `tabulate`, or a stored one of over 4 million transitions, has only each pair's mean payoff to pay.

    Args:
        model: A stored model or a `Model`, with a start.
        observe: "position" numbers the states, as in `env.unwrapped.states`. "state" gives their parts as a `Box`.
        actions: All the actions, in the order wanted. With these and observe="state", the states are never listed, and
            may be infinitely many.
        max_steps: After so many, an episode is truncated.

    Example:
        >>> env = mk.to_gymnasium(mk.load("examples/machine.csv", discount=0.95, start="New"))
        >>> observation, info = env.reset(seed=0)
        >>> observation, info["state"], len(info["action_mask"])
        (0, 'New', 3)
    """
    if isinstance(model, Sequence):
        raise ModelError("An environment has one model. Make the time a field of its state.")
    model = check_model(model, undiscounted=True)
    check_count("max_steps", max_steps)
    if observe not in ("position", "state"):
        raise ValueError(f'observe must be "position" or "state"; got {observe!r}.')
    if model.start is None:
        raise ModelError("The model has no start. Give one with start=.")
    library = _gymnasium()
    from mdpkit.io.gym import Environment

    mdp: MDP | None
    try:
        if actions is None:
            mdp = stored(model)
            offered = subset(mdp.action_labels, used_actions(mdp))
        else:
            offered = Labels.given("action", listed := list(actions), len(listed))
            mdp = model if isinstance(model, MDP) else None
        states = None if observe == "state" else states_of(cast(Model, model)) if mdp is None else mdp.state_labels
    except TooLargeError:
        raise TooLargeError('The model is too large to list. Give all the actions=, and observe="state".') from None
    if not len(offered):
        raise ModelError("An environment needs an action, and there is none. Give at least one.")
    make = partial(Environment, model, states, offered)
    env = make()
    # With a spec, Gymnasium can make more of the same; it copies a spec deeply, but not a function within it.
    env.spec = library.envs.registration.EnvSpec("mdpkit/Model-v0", lambda: make(), max_episode_steps=max_steps)
    return env if max_steps is None else library.wrappers.TimeLimit(env, max_steps)
