"""The forms in which users give a policy, and the one-action model that a policy makes of an `MDP`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mdpkit.model.errors import ModelError
from mdpkit.model.labels import Labels, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, as_floats, expected_payoffs, offsets, survey
from mdpkit.model.terms import SUM_SLACK
from mdpkit.runtime.jit import Array, Floats, Ints, frozen


def policy_rows(mdp: MDP, policy: Any) -> Rows:
    """A row per state, whose "successors" are the pairs that the policy takes there. Terminal states' rows are empty."""
    state, action, probability = _choices(mdp, policy)
    for k in np.flatnonzero(~(probability >= 0)):
        raise ModelError(
            f"In state {mdp.state_labels[state[k]]!r}, the policy gives action {action[k : k + 1].tolist()[0]!r} "
            f"the probability {probability[k]}. Give a number from 0 to 1."
        )
    taken = (probability > 0) & ~mdp.terminal[state]
    state, action, probability = state[taken], action[taken], probability[taken]
    total = np.bincount(state, probability, mdp.n_states)
    for s in np.flatnonzero(~(np.abs(total - 1) < SUM_SLACK) & ~mdp.terminal):
        raise ModelError(
            f"In state {mdp.state_labels[s]!r}, the policy's probabilities sum to {total[s]:.10g}. Make them sum to 1."
        )
    first = offsets(np.bincount(state, minlength=mdp.n_states))
    return Rows.of(first, _pairs(mdp, state, action), probability).normalized()


def under_policy(mdp: MDP, policy: Any) -> MDP:
    """The model whose only action is to follow the policy."""
    choices = policy_rows(mdp, policy)
    pairs, acting = choices.successor.view(np.int64), ~mdp.terminal
    choices = choices._replace(first=frozen(choices.first[np.r_[acting, True]]))
    gain, cancelled = expected_payoffs(choices, mdp.gain[pairs])
    rows = mdp.rows.take(pairs)
    randomised = len(pairs) > choices.count
    if randomised:
        rows = rows.scaled(choices.probability)._replace(first=frozen(rows.first[choices.first]))
        cancelled = 2 * cancelled + float(np.abs(gain).max())  # the gains have now been averaged twice
    return dataclasses.replace(
        mdp,
        action_labels=Labels("action", 1),
        first_pair=frozen(offsets(acting).astype(np.int64)),
        action_code=np.zeros(choices.count, np.int32),
        rows=rows,
        row_survey=survey(rows, mdp.n_states, SUM_SLACK),
        extra_roundings=4 * randomised,
        gain=frozen(gain),
        largest_gain=float(np.abs(gain).max(initial=0)),
        cancelled_gain=mdp.cancelled_gain + cancelled,
    )


def _choices(mdp: MDP, policy: Any) -> tuple[Ints, Array, Floats]:
    """(state, action label, probability) triples, in order of state."""
    n = mdp.n_states
    if hasattr(policy, "action"):
        same_states = getattr(getattr(policy, "mdp", None), "state_labels", None) is mdp.state_labels
        policy = policy.policy if same_states else policy.action
    if isinstance(policy, Mapping) or callable(policy):
        policy = _asked(mdp, policy)
    elif isinstance(policy, str) or not isinstance(policy, Iterable):
        raise ModelError(
            f"The policy is {policy!r}. Give a solution, a function of the state, a dict, or an action per state."
        )
    if _is_matrix(mdp, policy):
        weights = as_floats(policy, "The policy")
        if weights.shape != (n, len(mdp.action_labels)):
            raise ModelError(
                f"The policy has shape {weights.shape}. Give a probability per state and action, "
                f"{(n, len(mdp.action_labels))}, or an action per state."
            )
        state, code = np.nonzero(weights)
        return state, mdp.action_labels.take(code), weights[state, code]
    actions = label_array(policy)
    if len(actions) != n:
        raise ModelError(f"The policy has {len(actions):,} actions. Give one for each of the {n:,} states.")
    if actions.dtype != object:
        return np.arange(n), actions, np.ones(n)
    mixes = [choice if isinstance(choice, Mapping) else {choice: 1.0} for choice in actions]
    return (
        np.repeat(np.arange(n), [len(mix) for mix in mixes]),
        label_array(action for mix in mixes for action in mix),
        as_floats([p for mix in mixes for p in mix.values()], "The policy's probabilities"),
    )


def _asked(mdp: MDP, policy: Any) -> list[Any]:
    """The answer of a dict or a function in each state."""
    states = zip(mdp.states.tolist(), mdp.terminal.tolist(), strict=True)
    if callable(policy):
        return [None if ends else policy(state) for state, ends in states]
    answers = []
    for state, ends in states:
        if not ends and state not in policy:
            raise ModelError(f"The policy has no action for state {state!r}. Give one for each state.")
        answers.append(policy.get(state))
    return answers


def _is_matrix(mdp: MDP, policy: Any) -> bool:
    """Whether the policy holds rows of probabilities, not actions that happen to be tuples."""
    first = policy[0] if isinstance(policy, list | tuple | np.ndarray) and len(policy) else None
    return isinstance(first, list | np.ndarray) and tuple(first) not in mdp.action_labels


def _pairs(mdp: MDP, state: Ints, action: Array) -> Ints:
    n_actions = len(mdp.action_labels)
    code = mdp.action_labels.positions(action)
    known = mdp.state_codes() * n_actions + mdp.action_code
    pairs = np.minimum(known.searchsorted(state * n_actions + code), mdp.n_pairs - 1)
    for k in np.flatnonzero((code < 0) | (known[pairs] != state * n_actions + code)):
        own = mdp.action_labels.take(mdp.action_code[slice(*mdp.first_pair[state[k] : state[k] + 2])])
        raise ModelError(
            f"The policy takes action {action[k : k + 1].tolist()[0]!r} in state {mdp.state_labels[state[k]]!r}, "
            f"where it is not feasible. Choose from {', '.join(map(repr, own[:10].tolist()))}{', ...' * (len(own) > 10)}."
        )
    return pairs
