"""The one reader of the forms in which users give a policy."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mdpkit.compiler.deferred import Deferred, deferred
from mdpkit.compiler.tabulate import tabulate
from mdpkit.errors import ModelError
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, plain
from mdpkit.model.lattice import encode_objects
from mdpkit.model.matching import in_order, is_pandas
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, as_floats, dense
from mdpkit.policy.base import Policy
from mdpkit.policy.functions import FunctionPolicy, UniformPolicy
from mdpkit.policy.table import TablePolicy, are_probabilities, probability_columns, some_actions


class Acts(Protocol):
    def action(self, state: Any, /) -> Any: ...


PolicyLike: TypeAlias = Policy | Acts | Callable[..., Any] | Mapping[Any, Any] | Sequence[Any] | ArrayLike
"""A result, or any object with an `action` method; a function of the state; a dict; an action for each state, or an
(S, A) array of probabilities; a frame with the columns state and action; or "uniform". For a list of
models, also a list of these."""


def is_uniform(given: Any) -> bool:
    return isinstance(given, str) and given == "uniform"


def read_policy(given: PolicyLike, model: Model | MDP, listed: MDP | Deferred | None = None) -> Policy:
    """Unless they are `listed` already, a `Model`'s states are listed only for a form that goes by their order."""
    if isinstance(given, Policy):
        return given.for_model(model)
    if is_uniform(given):
        return UniformPolicy()
    method = getattr(given, "action", None)
    if callable(function := method if callable(method) else given):
        return FunctionPolicy(function, model.extra_for(function) if isinstance(model, Model) else ())
    if isinstance(model, Model) and listed is None:
        return _of_dict(given) if isinstance(given, Mapping) else _of_data(given, deferred(model))
    return _of_data(given, listed or model)


def stored(model: Model | MDP, threads: int | None = None) -> MDP:
    return model if isinstance(model, MDP) else tabulate(model, threads=threads)


def stored_with(model: Model | MDP, given: PolicyLike, threads: int | None = None) -> tuple[MDP, Policy]:
    """The model stored, and the policy read for it."""
    mdp = stored(model, threads)
    return mdp, read_policy(given, model, mdp)


def policy_rows(mdp: MDP, given: PolicyLike) -> Rows:
    """A row per state, whose "successors" are the pairs that the policy takes there. A terminal state's is empty."""
    return read_policy(given, mdp).table_over(mdp).rows_in(mdp)


def _of_dict(given: Mapping[Any, Any]) -> TablePolicy:
    states, position = encode_objects("state", list(given), exact=True)
    listed = list(given.values())
    choices = [listed[i] for i in np.argsort(position)]
    return TablePolicy.of_choices(states, np.array([choice is None for choice in choices], bool), choices)


def _of_data(given: Any, mdp: Any) -> TablePolicy:
    if is_pandas(given) or hasattr(given, "columns"):
        given = _from_frame(given, mdp)
    given = dense(given)
    if isinstance(given, Mapping):
        return TablePolicy.of_answers(mdp, lambda state: _entry(given, state))
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ModelError(
            f"The policy is {given!r}. Give a solution, a function of the state, a dict, an action per state, "
            'or "uniform".'
        )
    if not isinstance(given, np.ndarray):
        given = list(given)
    elif given.ndim == 2 and are_probabilities(mdp, given):
        codes, weights = probability_columns(mdp, given.shape), as_floats(given, "The policy")
        state, column = np.nonzero(weights)
        chances = weights[state, column]
        return TablePolicy.checked(mdp.state_labels, mdp.terminal, state, mdp.action_labels, codes[column], chances)
    if len(given) != mdp.n_states:
        raise ModelError(f"The policy has {len(given):,} actions. Give one for each of the {mdp.n_states:,} states.")
    if isinstance(given, np.ndarray) and given.dtype != object:
        distinct, codes = np.unique(given[~mdp.terminal], axis=0 if given.ndim > 1 else None, return_inverse=True)
        actions, positions = encode_objects("action", list(map(plain, distinct)), exact=True)
        return TablePolicy.of_codes(mdp, actions, positions[codes.ravel()])
    return TablePolicy.of_list(mdp, list(given))


def _entry(given: Mapping[Any, Any], state: Any) -> Any:
    if state not in given:
        raise ModelError(f"The policy has no action for state {state!r}. Give one for each state.")
    return given[state]


def _from_frame(frame: Any, mdp: MDP | Deferred) -> Any:
    """By its columns of states, actions and perhaps probabilities; or else, for pandas, by its index."""
    present = set(getattr(frame, "columns", ()))

    def column(labels: Labels) -> list[Any]:
        if labels.kind in present:
            return list(map(plain, frame[labels.kind].to_list()))
        parts = list(labels.columns(np.empty(0, np.int64)))
        rows = zip(*(frame[name].to_list() for name in parts), strict=True) if present >= set(parts) else ()
        return [row if isinstance(labels[0], tuple) else row[0] for row in rows]

    states, actions = column(mdp.state_labels), column(some_actions(mdp))
    if states and actions:
        randomised = "probability" in present - set(mdp.state_labels.columns(np.empty(0, np.int64)))
        chances = frame["probability"].to_list() if randomised else [1.0] * len(states)
        mixes: dict[Any, dict[Any, float]] = {}
        for state, action, chance in zip(states, actions, chances, strict=True):
            if mixes.setdefault(state, {}) and not randomised and action not in mixes[state]:
                remedy = "Keep one, or add a column of probability."
                if "time" in present:
                    remedy = "A frame cannot give actions that change with time. Pass the solution itself."
                raise ModelError(f"The policy has two actions for state {state!r}. {remedy}")
            mixes[state][action] = chance
        return mixes
    if not is_pandas(frame):
        raise ModelError("A policy given as a frame needs the columns state and action.")
    if len(frame) == mdp.n_states and frame.ndim == 1:
        return list(in_order(frame, mdp.state_labels, "The policy"))
    return frame.to_dict("index") if frame.ndim == 2 else frame.to_dict()
