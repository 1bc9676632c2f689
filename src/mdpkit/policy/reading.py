"""The forms in which users give a policy, and the one-action model that a policy makes of an `MDP`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mdpkit.errors import ModelError, blaming
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.labels import Labels, label_array, plain
from mdpkit.model.matching import is_pandas
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows, as_floats, dense, expected_payoffs, offsets, survey
from mdpkit.model.terms import SUM_TOLERANCE
from mdpkit.runtime.jit import Array, Floats, Ints, frozen


class Choices(NamedTuple):
    """(state, action, probability) triples in order of state, and where each state's begin."""

    first: Ints
    state: Ints
    action: Array
    probability: Floats


def is_uniform(policy: Any) -> bool:
    """Whether it is the one that takes all feasible actions alike."""
    return isinstance(policy, str) and policy == "uniform"


def policy_rows(mdp: MDP, policy: Any) -> Rows:
    """A row per state, whose "successors" are the pairs that the policy takes there. A terminal state's is empty."""
    if is_uniform(policy):
        return Rows.of(mdp.first_pair, np.arange(mdp.n_pairs), np.ones(mdp.n_pairs)).normalized()
    first, state, action, probability = _choices(mdp, policy)
    return Rows.of(first, pairs_of(mdp, state, action), probability).normalized()


def checked_mixes(states: Labels, idle: Array, choices: Array) -> Choices:
    """From an action, or {action: probability}, for each state."""
    if choices.dtype != object:
        return _checked(states, idle, np.arange(len(choices)), choices, np.ones(len(choices)))
    mixes = [choice if isinstance(choice, Mapping) else {plain(choice): 1.0} for choice in choices]
    state = np.repeat(np.arange(len(mixes)), [len(mix) for mix in mixes])
    probability = as_floats([p for mix in mixes for p in mix.values()], "The policy's probabilities")
    return _checked(states, idle, state, label_array(action for mix in mixes for action in mix), probability)


def _checked(states: Labels, idle: Array, state: Ints, action: Array, probability: Floats) -> Choices:
    for k in np.flatnonzero(~(probability >= 0) & ~idle[state]):
        raise ModelError(
            f"In state {states[state[k]]!r}, the policy gives action {action[k : k + 1].tolist()[0]!r} "
            f"the probability {probability[k]}. Give a number from 0 to 1."
        )
    taken = (probability > 0) & ~idle[state]
    state, action, probability = state[taken], action[taken], probability[taken]
    total = np.bincount(state, probability, len(states))
    for s in np.flatnonzero(~(np.abs(total - 1) < SUM_TOLERANCE) & ~idle):
        raise ModelError(
            f"In state {states[s]!r}, the policy's probabilities sum to {total[s]:.10g}. Make them sum to 1."
        )
    return Choices(offsets(np.bincount(state, minlength=len(states))), state, action, probability)


def under_policy(mdp: MDP, policy: Any) -> MDP:
    """The model whose only action is to follow the policy."""
    choices = policy_rows(mdp, policy)
    pairs, acting = choices.successor.view(np.int64), ~mdp.terminal
    choices = choices._replace(first=frozen(choices.first[np.r_[acting, True]]))
    reward, cancelled = expected_payoffs(choices, mdp.reward[pairs])
    rows = mdp.rows.take(pairs)
    randomised = len(pairs) > choices.count
    if randomised:
        rows = rows.scaled(choices.probability)._replace(first=frozen(rows.first[choices.first]))
        cancelled = 2 * cancelled + float(np.abs(reward).max())  # the gains have now been averaged twice
    return dataclasses.replace(
        mdp,
        action_labels=Labels("action", 1),
        first_pair=frozen(offsets(acting).astype(np.int64)),
        action_code=np.zeros(choices.count, np.int32),
        rows=rows,
        row_survey=survey(rows, mdp.n_states, SUM_TOLERANCE),
        extra_roundings=mdp.extra_roundings + 4 * randomised,
        reward=frozen(reward),
        largest_reward=float(np.abs(reward).max(initial=0)),
        cancelled_reward=mdp.cancelled_reward + cancelled,
    )


def _choices(mdp: MDP, policy: Any) -> Choices:
    n, states = mdp.n_states, mdp.state_labels
    if hasattr(policy, "stages"):
        raise ModelError("This policy changes with time, which only evaluate and simulate allow. Use policy_at(time).")
    if hasattr(policy, "chosen") and _same_states(policy.mdp, mdp):
        return checked_mixes(states, mdp.terminal, policy.mdp.policy_array(*policy.chosen))
    if hasattr(policy, "actions_at"):
        policy = policy.actions_at(mdp.states)
    policy = (
        _as_dict(mdp, policy) if is_pandas(policy) or hasattr(policy, "columns") else getattr(policy, "action", policy)
    )
    policy = dense(policy)
    if isinstance(policy, Mapping) or callable(policy):
        policy = _asked(mdp, policy)
    elif isinstance(policy, str) or not isinstance(policy, Iterable):
        raise ModelError(
            f"The policy is {policy!r}. Give a solution, a function of the state, a dict, an action per state, "
            'or "uniform".'
        )
    if not isinstance(policy, np.ndarray):
        policy = list(policy)
    elif policy.ndim == 2 and _are_probabilities(mdp, policy):
        codes, weights = _columns(mdp, policy.shape), as_floats(policy, "The policy")
        state, column = np.nonzero(weights)
        return _checked(states, mdp.terminal, state, mdp.action_labels.take(codes[column]), weights[state, column])
    if len(policy) != n:
        raise ModelError(f"The policy has {len(policy):,} actions. Give one for each of the {n:,} states.")
    return checked_mixes(states, mdp.terminal, policy if isinstance(policy, np.ndarray) else _mixes(mdp, policy))


def _same_states(solved: Enumerated, mdp: MDP) -> bool:
    alike = solved.state_labels is mdp.state_labels or np.array_equal(solved.states, mdp.states)
    return alike and np.array_equal(solved.terminal, mdp.terminal)


def _asked(mdp: MDP, policy: Any) -> list[Any]:
    """The answer of a dict or a function in each state."""
    states = zip(mdp.state_labels.listed(np.arange(mdp.n_states)), mdp.terminal.tolist(), strict=True)
    if callable(policy):
        return [None if ends else _answer(policy, state) for state, ends in states]
    answers = []
    for state, ends in states:
        if not ends and state not in policy:
            raise ModelError(f"The policy has no action for state {state!r}. Give one for each state.")
        answers.append(policy.get(state))
    return answers


def _answer(policy: Any, state: Any) -> Any:
    try:
        return policy(state)
    except Exception:
        with blaming(f"State {state!r}, in the policy"):
            raise


def _as_dict(mdp: MDP, frame: Any) -> dict[Any, Any]:
    """A Series by its index; a frame by its state and action columns, or else as probabilities by index and column."""

    def column(labels: Labels) -> list[Any]:
        present, parts = set(getattr(frame, "columns", ())), list(labels.columns(np.empty(0, np.int64)))
        if labels.kind in present:
            return list(map(plain, frame[labels.kind].to_list()))
        rows = zip(*(frame[name].to_list() for name in parts), strict=True) if present >= set(parts) else ()
        return [row if isinstance(labels[0], tuple) else row[0] for row in rows]

    if (states := column(mdp.state_labels)) and (actions := column(mdp.action_labels)):
        return dict(zip(states, actions, strict=True))
    if not is_pandas(frame):
        raise ModelError("A policy given as a frame needs the columns state and action.")
    return dict(frame.to_dict("index") if frame.ndim == 2 else frame.to_dict())


def _mixes(mdp: MDP, answers: list[Any]) -> Array:
    """With rows of probabilities as {action: probability}, unless the actions themselves are tuples."""
    mixes = np.fromiter(answers, object, len(answers))
    for state, answer in enumerate(answers):
        if isinstance(answer, list | np.ndarray) and np.ndim(answer) == 1 and _are_probabilities(mdp, answer):
            codes = _columns(mdp, (mdp.n_states, len(answer)))
            mixes[state] = dict(zip(mdp.action_labels.listed(codes), answer, strict=True))
    return mixes


def _are_probabilities(mdp: MDP, rows: Any) -> bool:
    return np.asarray(rows).dtype.kind == "f" or not (mdp.n_pairs and isinstance(mdp.action_labels[0], tuple))


def _columns(mdp: MDP, shape: tuple[int, ...]) -> Ints:
    if (codes := mdp.action_columns(shape)) is None:
        raise ModelError(
            f"The policy has shape {shape}. Give a probability per state and action, "
            f"{(mdp.n_states, len(np.unique(mdp.action_code)))}, or an action per state."
        )
    return codes


def pairs_of(mdp: MDP, state: Ints, action: Array) -> Ints:
    n_actions = len(mdp.action_labels)
    code = mdp.action_labels.positions(action)
    known = mdp.state_codes() * n_actions + mdp.action_code
    pairs: Ints = np.minimum(known.searchsorted(state * n_actions + code), mdp.n_pairs - 1)
    for k in np.flatnonzero((code < 0) | (known[pairs] != state * n_actions + code)):
        own = mdp.action_labels.listed(mdp.action_code[slice(*mdp.first_pair[state[k] : state[k] + 2])])
        choices = ", ".join(map(repr, own[:10])) + ", ..." * (len(own) > 10)
        raise ModelError(
            f"The policy takes action {plain(action[k : k + 1].tolist()[0])!r} "
            f"in state {mdp.state_labels[state[k]]!r}, "
            f"where it is not feasible. Choose from {choices}."
        )
    return pairs
