"""Solve exactly on the states in and around the leader's visits, and value all beyond them by the features.

This is planning within an envelope (Dean, Kaelbling, Kirman and Nicholson, 1995). It catches what no smooth function
can, such as an obstacle or the edge of a buffer.

Where a model mixes slowly, the features err by far more than one decision is worth, and the solution would steer for
whichever border they flatter. So the solution looks only about a hundred steps ahead, and takes the features' values
from there on, as in the multiple-step greedy policies of Efroni, Dalal, Scherrer and Mannor (2018). Where even that
misleads, an envelope with walls may do better.
"""

import dataclasses
import warnings
from typing import ClassVar, NamedTuple

import numpy as np

from mdpkit.compiler.runner import run
from mdpkit.errors import ConvergenceWarning
from mdpkit.exact.solve import solve
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.lattice import Form, subset
from mdpkit.model.mdp import MDP
from mdpkit.model.rows import Rows
from mdpkit.model.terms import signed
from mdpkit.planning.budget import SEARCH_SHARE, Budget
from mdpkit.planning.greedy import Greedy, Table
from mdpkit.planning.improvers.enclosure import enclose
from mdpkit.planning.improvers.homing import safer_beyond
from mdpkit.planning.improvers.improver import EnvelopeFigures, Improver, Situation
from mdpkit.planning.trials import RUNS, Sample
from mdpkit.runtime.jit import Array, Floats, frozen
from mdpkit.runtime.memory import available_memory

# Only the quality of the candidates, and the keeping of time, rest on these.
_FIRST_OUTCOMES, _NOMINAL_OUTCOMES = 2e4, 2.5e6  # for each second of the time limit, and of work
_FEWEST_STATES = 10_000  # where time allows
_LISTED_SLOWDOWN = 5  # for states that are not tuples of ints
_GROWTH, _LATE_GROWTH = 3.5, 1.3
_BYTES_PER_OUTCOME = 150  # at the peak
_SHARE = 0.1  # of the time, for one envelope
_BUILDING_SHARE = 0.5  # of that, before it is known whether the envelope is worth solving
_MOST_ITERATIONS = 30
_LEAST_COVERAGE = 0.1  # of the leader's visits, without which an envelope is not worth a trial
_WALLED_COVERAGE = 0.5  # and without which runs would meet walls all the time
_FULL_COVERAGE, _GAIN = 0.99, 0.005  # of the visits and of the score; with the one and without the other, growth slows
_COVERAGE_STATES = 2000
_FINEST, _COARSEST = 1e-7, 1e-4  # tolerances, relative to the values
_TOLERANCE = 0.01  # between those, relative to what a correction of the values can amount to


class Outside(NamedTuple):
    """What the features say of the states beyond an envelope."""

    states: Array
    """Whether each is beyond it, and not terminal."""
    values: Floats
    """Of all states."""
    best: float
    """Among the values of the visits."""
    doubt: float
    """By how much the values may err."""


class Border(NamedTuple):
    """How the envelope's own model deals with leaving it."""

    rows: Rows
    toll: Floats
    """What each pair pays for that, on average."""
    values: Floats
    """Those of the terminal states, and a first guess for the rest."""


class Envelope(Improver):
    """Each envelope is larger than the last, until it takes its full share of the time or has little left to gain.

    The `caution` is the share of their possible error that comes off the values beyond the envelope, lest it lure the
    policy out. The solution looks at most 1 / `gap` steps ahead, on average.
    """

    name = "envelope"
    ranges: ClassVar = {"caution": (0.1, 1, 10), "gap": (1e-4, 0.01, 0.03)}

    def __init__(self) -> None:
        super().__init__()
        self._outcomes = 0.0
        self._coverage = 0.0
        self._gaining = False
        self._built_on: Greedy | None = None

    def report(self, lead: float, rng: np.random.Generator) -> None:
        super().report(lead, rng)
        self._gaining = lead > _GAIN

    def wants_last_turn(self, situation: Situation) -> bool:
        """An envelope nearly always does better than the fit that it is built on."""
        return self._coverage >= _LEAST_COVERAGE and situation.fitted is not self._built_on

    def propose(self, situation: Situation) -> Greedy | None:
        budget, last = situation.budget, situation.last_envelope
        seconds, simulator = _seconds(budget), situation.simulator
        slowdown = _NOMINAL_OUTCOMES / simulator.plain_rate(situation.model) if simulator.plain else 1
        if last and not budget.repeatable:
            most = seconds * last.outcomes / last.seconds
        else:
            is_lattice = Form.of(situation.model.some_state()) is not None
            most = seconds * _NOMINAL_OUTCOMES / max(slowdown, 1 if is_lattice else _LISTED_SLOWDOWN)
        growth = _GROWTH if self._coverage < _FULL_COVERAGE or self._gaining else _LATE_GROWTH
        # Where no fit has found a way, as to a distant goal, only a large envelope will.
        outcomes_per_state = situation.fitted.architecture.outcomes_per_state
        least = max(_FIRST_OUTCOMES * budget.scale / slowdown, _FEWEST_STATES * outcomes_per_state)
        wanted = most if situation.stuck else max(least, growth * self._outcomes, last.outcomes if last else 0)
        self._outcomes = max(min(wanted, most, available_memory() / 2 / _BYTES_PER_OUTCOME), 1)
        began = budget.spent
        policy = self._solved(situation, int(self._outcomes))
        took = (budget.spent - began) / (1 if policy else _BUILDING_SHARE)
        situation.last_envelope = EnvelopeFigures(self._outcomes, took, self._coverage)
        return policy

    def _solved(self, situation: Situation, outcomes: int) -> Greedy | None:
        budget, model = situation.budget, situation.planning_model()
        visits = situation.sample(max(1, int(outcomes / situation.fitted.architecture.outcomes_per_state / 2)))
        mdp, inside, labels, positions = run(
            model, lambda runner: enclose(runner, visits, outcomes), "envelope", situation.request.threads
        )
        acting = np.flatnonzero(~mdp.terminal)
        order = np.argsort(positions[acting])
        states = subset(labels, positions[acting][order])
        shares = _shares_of_visits(states, situation)
        self._coverage, self._built_on = float(shares.sum()), situation.fitted
        if self._coverage < _LEAST_COVERAGE:
            return None

        outer = self._outer_values(situation, model, visits)
        values, usual = outer.values(labels)[positions], outer.values(visits.states)
        ahead = mdp.P @ values
        residual = np.maximum.reduceat(mdp.reward + mdp.discount * ahead, mdp.first_pair[acting]) - values[acting]
        discount = mdp.discount if inside == mdp.n_states else min(mdp.discount, 1 - self.settings["gap"])
        correction = Sample(states, shares).deviation(residual[order]) / (1 - discount)
        spread = visits.deviation(usual)
        beyond = outer.architecture.acts(labels)[positions] & (np.arange(mdp.n_states) >= inside)
        doubt = min(spread, correction) if correction else spread
        rows, toll, values = self._border(mdp, Outside(beyond, values, usual.max(), doubt))

        reward = frozen(mdp.reward + (mdp.discount - discount) * ahead - discount * toll)
        size = max(np.abs(values).max(), mdp.largest_reward / (1 - mdp.discount) / 1e3, 1e-300)
        mdp = dataclasses.replace(
            mdp,
            discount=discount,
            rows=rows,
            reward=reward,
            largest_reward=float(np.abs(reward).max()),
            terminal_reward=frozen(np.where(mdp.terminal, values, 0.0)),
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the trial will tell what the answer is worth
            solution = solve(
                mdp,
                tol=float(np.clip(_TOLERANCE * correction, _FINEST * size, _COARSEST * size)),
                initial=signed(values, mdp.sense),
                max_iter=None if situation.stuck and not budget.repeatable else _MOST_ITERATIONS,
                time_limit=None if budget.repeatable else _seconds(budget),
                threads=situation.request.threads,
            )
        rewards = signed(solution.value, mdp.sense)[acting][order]
        policy = outer.with_table(Table(states, rewards, solution.table.actions, solution.table.code[order]))
        if not (beyond.any() and situation.simulator.averaged):
            return policy
        exits = labels.listed(situation.rng.choice(positions[beyond], RUNS))
        return safer_beyond(policy, exits, visits, situation)

    def _border(self, mdp: MDP, outside: Outside) -> Border:
        """A run that leaves ends there, and gets the features' value less some caution."""
        cautious = np.minimum(outside.values, outside.best) - self.settings["caution"] * outside.doubt
        return Border(mdp.rows, np.zeros(mdp.n_pairs), np.where(outside.states, cautious, outside.values))

    @staticmethod
    def _outer_values(situation: Situation, model: Model, visits: Sample) -> Greedy:
        """The best features' values, at the least level that simulation finds likely for the leader."""
        fitted, score = situation.fitted, situation.record.score - situation.record.noise
        if situation.simulator.averaged:
            shift = score / (1 - model.discount) - float(visits.weights @ fitted.values(visits.states))
        else:
            shift = score - situation.simulator.start_value(fitted)
        return fitted.with_table(None, shift)


class WalledEnvelope(Envelope):
    """A run that would leave stays where it is, as in a model whose queues are capped, and pays for the step not taken.

    So it needs only the features' slopes at the border. Their levels there can be far out where costs are rare, or come
    in jumps. The step's change in value is made worse by `toll` times its size, lest the wall lure the policy.
    """

    name = "walled envelope"
    ranges: ClassVar = {"toll": (1, 2, 18), "gap": (1e-4, 1e-3, 0.01)}

    def is_ready(self, situation: Situation) -> bool:
        return situation.last_envelope is None or situation.last_envelope.coverage >= _WALLED_COVERAGE

    def wants_last_turn(self, situation: Situation) -> bool:
        """Walls suit only some models."""
        return situation.leader.name == self.name and super().wants_last_turn(situation)

    def _border(self, mdp: MDP, outside: Outside) -> Border:
        rows = mdp.rows
        exits = np.flatnonzero(outside.states[rows.successor])
        pairs = rows.row_at(exits)
        origins = mdp.state_codes()[pairs]
        change = outside.values[rows.successor[exits]] - outside.values[origins]
        tolls = rows.probability[exits] * (self.settings["toll"] * np.abs(change) - change)
        successor = rows.successor.copy()
        successor[exits] = origins
        return Border(
            rows._replace(successor=frozen(successor)), np.bincount(pairs, tolls, mdp.n_pairs), outside.values
        )


def _seconds(budget: Budget) -> float:
    return max(min(_SHARE * budget.scale, budget.left_until(SEARCH_SHARE)), 0)


def _shares_of_visits(states: Labels, situation: Situation) -> Floats:
    """The share of some fresh visits that falls on each of the states."""
    visits = situation.visits(_COVERAGE_STATES)
    positions = states.positions(visits.states.array)
    return np.bincount(positions[positions >= 0], visits.weights[positions >= 0], len(states))
