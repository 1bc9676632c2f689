"""The places that some states' pairs lead to, and the mean terms of a curve on arrival at each."""

import math
from typing import Any, NamedTuple

import numpy as np

from mdpkit.approximation.functional import Setting
from mdpkit.compiler.coordinates import spread
from mdpkit.compiler.outcomes import Dynamics, walk
from mdpkit.compiler.primitives import has_any, locate, read, shared_with_users
from mdpkit.compiler.runner import Runner, run
from mdpkit.features.builtin import tile_of
from mdpkit.features.places import Map
from mdpkit.planning.greedy import Compiled
from mdpkit.runtime.jit import Array, Floats, Ints


class Terms(NamedTuple):
    """Those of a curve: 1, some parts of the state, and the squares of some. Each is measured from its `centre`."""

    straight: Ints
    squared: Ints
    centre: Floats

    @property
    def width(self) -> int:
        return 1 + len(self.straight) + len(self.squared)


class Arrivals(NamedTuple):
    state: Ints
    reward: Floats
    """These two have an item for each feasible pair. The reward includes what any end is worth."""
    pair: Ints
    place: Ints
    terms: Floats
    """These three have an entry for each stretch of a pair's outcomes that go on at one place. The terms are summed
    with the outcomes' probabilities."""

    def followed_by(self, others: "Arrivals", first_state: int) -> "Arrivals":
        renumbered = others._replace(state=others.state + first_state, pair=others.pair + len(self.state))
        return Arrivals(*map(np.concatenate, zip(self, renumbered, strict=True)))


def arrivals_from(states: list[Any], map_: Map, terms: Terms, architecture: Compiled) -> Arrivals:
    def job(runner: Runner) -> Arrivals:
        runner.spend(math.inf)
        column, setting = runner.column_of("state", states), architecture.setting(runner)
        given = setting, map_.tiling(), terms, np.empty(len(map_.shape))

        def listed(pairs: int, entries: int) -> tuple[tuple[int, int], Arrivals]:
            pair, place = np.zeros((2, entries), np.int64)
            out = Arrivals(np.zeros(pairs, np.int64), np.zeros(pairs), pair, place, np.zeros((entries, terms.width)))
            return runner.call(_list, lambda i: architecture.check(states[i]), runner.dynamics, column, given, out), out

        return listed(*listed(0, 0)[0])[1]

    return run(architecture.model, job, "arrivals", 1, [architecture.basis.add_own])


@shared_with_users
def _arrive(so_far: Any, mass: float, probability: float, state: Any, reward: float, own: Any) -> Any:
    """`so_far` has the pair's reward, the number of all entries, and the place of the pair's last."""
    rewards, entries, latest = so_far
    dynamics, (setting, (counts, edges), terms, x), out = own
    rewards += probability * reward
    if not has_any(dynamics.actions(state, *dynamics.action_args)):
        return rewards + probability * setting.discount * setting.worth[locate(setting.ends, state)], entries, latest
    spread(state, setting.features.shape, x)
    place = tile_of(x, counts, edges)
    entry = entries - (place == latest)
    if entry < len(out.place):
        out.place[entry] = place
        out.terms[entry, 0] += probability
        for j, axis in enumerate(terms.straight):
            out.terms[entry, 1 + j] += probability * (x[axis] - terms.centre[axis])
        for j, axis in enumerate(terms.squared):
            out.terms[entry, 1 + len(terms.straight) + j] += probability * (x[axis] - terms.centre[axis]) ** 2
    return rewards, entry + 1, place


def _list(
    at: Ints, dynamics: Dynamics, states: Array, given: tuple[Setting, Any, Terms, Floats], out: Arrivals
) -> tuple[int, int]:
    """Returns the numbers of pairs and of entries, whether or not they had room."""
    pairs = entries = 0
    for i in range(len(states)):
        at[0], state = i, read(states, i, dynamics.like)
        for action in dynamics.actions(state, *dynamics.action_args):
            found = walk(dynamics, state, action, _arrive, (0.0, entries, -1), (dynamics, given, out))
            reward, end, _ = found.total
            for entry in range(entries, min(end, len(out.pair))):
                out.pair[entry] = pairs
                for j in range(out.terms.shape[1]):
                    out.terms[entry, j] = 0.0 if found.forbidden else out.terms[entry, j] / found.mass
            if not found.forbidden:
                if pairs < len(out.state):
                    out.state[pairs], out.reward[pairs] = i, reward / found.mass
                pairs, entries = pairs + 1, end
    return pairs, entries
