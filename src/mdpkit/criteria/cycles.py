"""Refuse a model whose total reward is infinite or undefined, by a state on the cycle that makes it so."""

import numpy as np

from mdpkit.bellman.storage.choice import Storage
from mdpkit.criteria.average import AverageCertifier
from mdpkit.errors import ModelError, NoValueError
from mdpkit.methods.auto import adaptive
from mdpkit.methods.driver import run
from mdpkit.methods.goal import Goal
from mdpkit.model.graph import closed_classes, end_components, reaching
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import payoff_name
from mdpkit.model.transforms.collapse import Collapsed, regrouped


def check_cycles(collapsed: Collapsed, storage: Storage) -> None:
    """With the free cycles gone, every state must have a way to end, and every other cycle must lose."""
    mdp, every = collapsed.mdp, np.ones(collapsed.mdp.n_pairs, bool)
    if not (ending := reaching(mdp, mdp.terminal)).all():
        state = int(np.argmax(~ending & (closed_classes(mdp, every) >= 0)))
        cycle = "that the process cannot leave and whose {}s go on for ever"
        raise NoValueError(_refusal(collapsed, state, cycle, "infinite or undefined"))
    if not (mdp.reward > 0).any():
        return
    label, inner = end_components(mdp, every)
    pairs, owner = np.flatnonzero(inner), mdp.state_codes()
    pairs = pairs[np.argsort(label[owner[pairs]], kind="stable")]
    cuts = label[owner[pairs]].searchsorted(np.arange(label.max() + 2))
    place = np.zeros(mdp.n_states, np.int32)
    for component in np.unique(label[owner[inner & (mdp.reward > 0)]]):
        own = pairs[cuts[component] : cuts[component + 1]]
        states, counts = np.unique(owner[own], return_counts=True)
        place[states] = np.arange(len(states))
        _check_loses(collapsed, regrouped(mdp, own, counts, place, np.zeros(len(states))), states.tolist(), storage)


def _check_loses(collapsed: Collapsed, cycle: MDP, states: list[int], storage: Storage) -> None:
    """By the sign of the best average reward in it."""
    average = AverageCertifier(cycle, storage.operator(cycle))
    goal = Goal(None, None, None)
    goal.sign_only = True
    outcome = run(adaptive, average, average.start(None), goal)
    if outcome.ending == "interrupted":
        raise KeyboardInterrupt
    if (gain := outcome.certificate.offset).high < 0:
        return
    greedy = np.zeros(cycle.n_pairs, bool)
    greedy[cycle.first_pair[:-1] + outcome.certificate.backup.policy] = True
    state = states[int(np.argmax(closed_classes(cycle, greedy) >= 0))]
    if gain.low > 0:
        raise ModelError(_refusal(collapsed, state, "whose {}s improve the total on every round", "infinite"))
    undefined = "undefined for a policy that stays there"
    raise ModelError(_refusal(collapsed, state, "whose {}s are not all 0, but cancel out", undefined))


def _refusal(collapsed: Collapsed, state: int, cycle: str, verdict: str) -> str:
    name = payoff_name(collapsed.mdp.sense)
    return (
        f"State {collapsed.label_of(state)!r} is on a cycle {cycle.format(name)}, so the total {name} is {verdict}. "
        "Name the states where the process ends in terminal=; or use a discount below 1, horizon= or "
        'criterion="average".'
    )
