"""The cycles that make a total infinite, and the refusal of those that leave it undefined."""

import dataclasses
from typing import NoReturn

import numpy as np

from mdpkit.bellman.storage.choice import Storage
from mdpkit.criteria.average import AverageCertifier
from mdpkit.errors import ModelError, NoValueError
from mdpkit.methods.auto import adaptive
from mdpkit.methods.driver import run
from mdpkit.methods.goal import Goal
from mdpkit.model.graph import closed_classes, end_components, ways_to
from mdpkit.model.labels import Labels
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import payoff_name
from mdpkit.model.transforms.collapse import Collapsed, regrouped
from mdpkit.runtime.jit import Array, Ints


def gaining_cycles(collapsed: Collapsed, allowed: Array, storage: Storage) -> Ints:
    """For each state of an end component whose best average reward is above 0, a pair of a policy that gains; else -1.

    The free cycles must be gone, so that an average of 0 means rewards that cancel out.
    """
    mdp = collapsed.mdp
    label, inner = end_components(mdp, allowed)
    policy, paying = np.full(mdp.n_states, -1), np.flatnonzero(inner & (mdp.reward > 0))
    if not len(paying):
        return policy
    owner = mdp.state_codes()
    mixed = np.intersect1d(label[owner[paying]], label[owner[inner & (mdp.reward < 0)]])
    paying = paying[~np.isin(label[owner[paying]], mixed)]
    if len(paying):  # with nothing to lose, it is enough to come back to a reward
        policy = ways_to(mdp, inner, np.bincount(owner[paying], minlength=mdp.n_states) > 0)
        policy[owner[paying]] = paying

    pairs = np.flatnonzero(inner)
    pairs = pairs[np.argsort(label[owner[pairs]], kind="stable")]
    cuts = label[owner[pairs]].searchsorted(np.arange(label.max() + 2))
    place = np.zeros(mdp.n_states, np.int32)
    for component in mixed:
        own = pairs[cuts[component] : cuts[component + 1]]
        states, counts = np.unique(owner[own], return_counts=True)
        place[states] = np.arange(len(states))
        gaining = _gaining_policy(collapsed, regrouped(mdp, own, counts, place, np.zeros(len(states))), states, storage)
        if gaining is not None:
            policy[states] = own[gaining]
    return policy


def _gaining_policy(collapsed: Collapsed, cycle: MDP, states: Ints, storage: Storage) -> Ints | None:
    """Its pairs, or None if every policy loses: by the sign of the best average reward."""
    # A merged state may have one action twice, so they are numbered anew.
    number = np.arange(cycle.n_pairs) - cycle.first_pair[cycle.state_codes()]
    cycle = dataclasses.replace(cycle, action_labels=Labels("action", int(number.max()) + 1), action_code=number)
    average = AverageCertifier(cycle, storage.operator(cycle))
    goal = Goal(None, None, None)
    goal.sign_only = True
    outcome = run(adaptive, average, average.start(None), goal)
    if outcome.ending == "interrupted":
        raise KeyboardInterrupt
    found = outcome.latest if outcome.latest.size else outcome.certificate  # the tightest may not show the sign
    if (gain := found.offset).high < 0:
        return None
    pairs: Ints = cycle.first_pair[:-1] + average.operator.to_numpy(found.backup.policy)
    if gain.low > 0:
        return pairs
    greedy = np.bincount(pairs, minlength=cycle.n_pairs) > 0
    state = states[np.argmax(closed_classes(cycle, greedy) >= 0)]
    problem = "is on a cycle whose {}s are not all 0, but cancel out"
    raise ModelError(_refusal(cycle, collapsed.label_of(state), problem, "undefined for a policy that stays there"))


def refuse_endless(mdp: MDP) -> NoReturn:
    """A model without one finite value was hardly meant to be solved for its total."""
    trapped = closed_classes(mdp, np.ones(mdp.n_pairs, bool)) >= 0
    problem = "is on a cycle that the process cannot leave and whose {}s go on for ever"
    raise NoValueError(_refusal(mdp, mdp.state_labels[int(trapped.argmax())], problem, "infinite in every state"))


def refuse_undefined(collapsed: Collapsed, state: int) -> NoReturn:
    problem = "can get to a cycle that gains for ever only at the risk of one that loses for ever"
    raise NoValueError(_refusal(collapsed.mdp, collapsed.label_of(state), problem, "undefined"))


def _refusal(mdp: MDP, state: object, problem: str, verdict: str) -> str:
    name = payoff_name(mdp.sense)
    return (
        f"State {state!r} {problem.format(name)}, so the total {name} is {verdict}. "
        "Name the states where the process ends in terminal=; or use a discount below 1, horizon= or "
        'criterion="average".'
    )
