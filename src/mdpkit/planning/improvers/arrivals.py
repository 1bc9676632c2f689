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
from mdpkit.features.places import Map, Terms
from mdpkit.planning.greedy import Compiled
from mdpkit.runtime.jit import Array, Floats, Ints


class Arrivals(NamedTuple):
    state: Ints
    reward: Floats
    ahead: Floats
    """The mean worth of ending with that step. These three have an item for each feasible pair."""
    pair: Ints
    place: Ints
    terms: Floats
    """These three have an entry for each stretch of a pair's outcomes that go on at one place. The terms are summed
    with the outcomes' probabilities."""

    @classmethod
    def blank(cls, pairs: int, entries: int, width: int) -> "Arrivals":
        pair, place = np.zeros((2, entries), np.int64)
        reward, ahead = np.zeros((2, pairs))
        return cls(np.zeros(pairs, np.int64), reward, ahead, pair, place, np.zeros((entries, width)))

    def followed_by(self, others: "Arrivals", first_state: int) -> "Arrivals":
        renumbered = others._replace(state=others.state + first_state, pair=others.pair + len(self.state))
        return Arrivals(*map(np.concatenate, zip(self, renumbered, strict=True)))


class _Reading(NamedTuple):
    """What it takes to read a state, with room for its parts."""

    setting: Setting
    counts: Ints
    edges: Floats
    terms: Terms
    parts: Floats


def arrivals_from(states: list[Any], map_: Map, terms: Terms, architecture: Compiled) -> Arrivals:
    def job(runner: Runner) -> Arrivals:
        runner.spend(math.inf)
        column = runner.column_of("state", states)
        reading = _Reading(architecture.setting(runner), *map_.tiling(), terms, np.empty(len(map_.shape)))

        def fill(out: Arrivals) -> tuple[int, int]:
            return runner.call(_fill, lambda i: architecture.check(states[i]), runner.dynamics, column, reading, out)

        needed = fill(Arrivals.blank(0, 0, terms.width))
        arrivals = Arrivals.blank(*needed, terms.width)
        fill(arrivals)
        return arrivals

    return run(architecture.model, job, "arrivals", 1, [architecture.basis.add_own])


@shared_with_users
def _arrive(so_far: Any, mass: float, probability: float, state: Any, reward: float, given: Any) -> Any:
    """`so_far` has the pair's reward and value ahead, the number of all entries, and the place of the pair's last."""
    rewards, ahead, entries, latest = so_far
    dynamics, (setting, counts, edges, terms, x), out = given
    rewards += probability * reward
    if not has_any(dynamics.actions(state, *dynamics.action_args)):
        return rewards, ahead + probability * setting.worth[locate(setting.ends, state)], entries, latest
    spread(state, setting.features.shape, x)
    place = tile_of(x, counts, edges)
    entry = entries - (place == latest)
    if entry < len(out.place):
        out.place[entry] = place
        out.terms[entry, 0] += probability
        for j in range(len(terms.axes)):
            out.terms[entry, 1 + j] += probability * (max(x[terms.axes[j]], terms.knots[j]) - terms.centres[j])
    return rewards, ahead, entry + 1, place


def _fill(at: Ints, dynamics: Dynamics, states: Array, reading: _Reading, out: Arrivals) -> tuple[int, int]:
    """Returns the numbers of pairs and of entries, whether or not they had room."""
    pairs = entries = 0
    for i in range(len(states)):
        at[0], state = i, read(states, i, dynamics.like)
        for action in dynamics.actions(state, *dynamics.action_args):
            found = walk(dynamics, state, action, _arrive, (0.0, 0.0, entries, -1), (dynamics, reading, out))
            reward, ahead, end, _ = found.total
            for entry in range(entries, min(end, len(out.pair))):
                out.pair[entry] = pairs
                for j in range(out.terms.shape[1]):
                    out.terms[entry, j] = 0.0 if found.forbidden else out.terms[entry, j] / found.mass
            if not found.forbidden:
                if pairs < len(out.state):
                    out.state[pairs], out.reward[pairs] = i, reward / found.mass
                    out.ahead[pairs] = ahead / found.mass
                pairs, entries = pairs + 1, end
    return pairs, entries
