"""A better bias for an average solve that is stuck spreading news along the graph, one state a round."""

import dataclasses

import numpy as np

from mdpkit.bellman.storage.stored.topological import Topological, largest_component
from mdpkit.model.graph import closed_classes, reaching
from mdpkit.model.mdp import MDP
from mdpkit.model.strong import decomposed
from mdpkit.runtime.jit import Floats, Ints, frozen

_EXCESS = 1e-9  # of the largest reward, by which a gain is overstated so that equal classes lose (speed)


def bias_by_components(mdp: MDP, bias: Floats, change: Floats, greedy: Ints) -> Floats | None:
    """The best total, less the gain on each step, on the way to the best closed class that is known.

    `change` is Th - h, and `greedy` holds the pairs of its policy. The class keeps its `bias`, as do the states that
    cannot reach it. The rest is solved in topological order, or else the result is None. It is only a new start.
    """
    label = closed_classes(mdp, np.bincount(greedy.astype(np.int64), minlength=mdp.n_pairs) > 0)
    least = np.full(label.max() + 1, np.inf)
    np.minimum.at(least, label[label >= 0], change[label >= 0])
    best = label == np.where(least < np.inf, least, -np.inf).argmax()
    gain = change[best].max()
    first, successor, probability = mdp.rows
    owner = mdp.state_codes()
    staying = np.where((successor[first[:-1]] == owner) & (probability[first[:-1]] == 1), mdp.reward, -np.inf)
    if staying.max() > gain:
        best, gain = np.arange(mdp.n_states) == owner[staying.argmax()], staying.max()
    fixed = best | mdp.terminal | ~reaching(mdp, best)

    reward = frozen(mdp.reward - (gain + _EXCESS * mdp.largest_reward))
    net = dataclasses.replace(mdp, reward=reward, discount=1.0, must_end=False)
    if fixed.all() or (parts := decomposed(net, fixed, largest_component(net))) is None:
        return None
    bounds = np.repeat(bias[:, None], 2, axis=1)
    solver = Topological(net, parts, bounds, np.zeros(mdp.n_states, np.int32))
    while solver.finished < len(parts.order):
        if not solver.advance():
            return None
    return bounds[:, 0].copy()
