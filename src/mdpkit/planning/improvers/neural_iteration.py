"""Correct the best fit by a small neural network, in λ-policy iteration (Bertsekas and Ioffe, 1996).

The network finds how the parts of a state act together, as two jams do on one route, which no list of features
foresees. Alone it would learn far too slowly, and say nothing sound beyond its sample. So it learns only what the fit
gets wrong, and looks only so many steps ahead before it trusts the fit.
"""

import collections
import math
from typing import Any

import numpy as np

from mdpkit.compiler.runner import Runner, run
from mdpkit.features.neural import NAME, Network
from mdpkit.features.places import Map
from mdpkit.model.functions import Model
from mdpkit.planning.budget import SEARCH_SHARE
from mdpkit.planning.greedy import Greedy
from mdpkit.planning.improvers.backups import ENDED, GREEDY, Backups, Runs
from mdpkit.planning.improvers.improver import Improver, Situation
from mdpkit.planning.improvers.placing import MOST_PLACES, place_axes
from mdpkit.planning.improvers.training import Trainer
from mdpkit.planning.trials import RUNS, Candidate
from mdpkit.runtime.jit import Floats

# Only the quality of the candidates, and the keeping of time, rest on these.
_SHARE, _LONG_SHARE = 0.07, 0.14  # of the time, for an attempt, and for one after a success
_FEWEST_BACKUPS = 100_000  # that the whole time must allow, for a network to be worth training
_OUTCOMES_PER_SECOND, _TRAINING_OUTCOMES, _CHEAP_PARTS = 8e6, 8, 40  # nominally; so many parts double the cost
_RUNS, _STEPS = 64, 16  # between two spells of training
_REPLAYED, _USES = 16, 4  # such stretches are kept, and each of their states is trained on so many times
_LAMBDA = 0.6
_HORIZONS = 50, 200, 800  # steps, in the first attempts on one base
_EXPLORATION = 0.0, 0.0, 0.0, 0.01, 0.01, 0.03, 0.1, 1.0  # in equal shares of the runs; the last finds rare traps
_RUN_LENGTH = 200  # steps, on average, before a run begins anew
_STATES, _SAMPLING_SHARE = 10_000, 0.005  # of the sample that shows the levels, and its time
_SAMPLED_EXPLORATION = 0.0, 0.05, 0.2, 1.0


class NeuralIteration(Improver):
    """Each attempt goes on from the last. After a failure it takes up a better base, if there is one."""

    name = "neural policy iteration"
    needs_numbers = learns_on = True
    first_penalty = 0.3  # a first attempt seldom shows what it can do

    def __init__(self) -> None:
        super().__init__()
        self._trainer: Trainer | None = None
        self._base: Greedy | None = None
        self._attempts = 0
        """On that base."""
        self._states: list[Any] = []
        """Where its runs stand."""
        self._ends = False
        """Whether any run has ended."""
        self._led = False

    def report(self, lead: float, rng: np.random.Generator) -> None:
        self._led = lead > 0

    def propose(self, situation: Situation) -> Greedy | None:
        fitted, model = situation.fitted, situation.planning_model()
        self.finished = situation.budget.limit * _nominal_speed(situation) < _FEWEST_BACKUPS
        if self.finished:
            return None
        trainer = self._trainer = self._trainer or Trainer(_untrained(situation))
        if self._base is None or not (self._led or fitted.recipe.network or fitted is self._base):
            self._base, self._attempts = fitted, 0
            self._states = situation.simulator.drawn_starts(situation.seed(), _RUNS)
            trainer.forget()

        live = _corrected(self._base, trainer.network, 0.0, model, situation)

        def job(runner: Runner) -> None:
            self._learn(runner, trainer, live, situation)

        run(model, job, "backups", situation.request.threads, live.user_functions())
        self._attempts += 1
        return _corrected(self._base, trainer.average.copy(), trainer.scale, model, situation)

    def _learn(self, runner: Runner, trainer: Trainer, live: Greedy, situation: Situation) -> None:
        """The `live` policy shares the trainer's weights, and so changes as it learns."""
        budget, column = situation.budget, live.architecture.basis.names.index(NAME)
        seconds = min((_LONG_SHARE if self._led else _SHARE) * budget.scale, budget.left_until(SEARCH_SHARE))
        late, most = budget.alarm(seconds), seconds * _nominal_speed(situation) if budget.repeatable else math.inf
        exploration = np.resize(np.array(_EXPLORATION), _RUNS)
        runs = Runs(runner, self._states, 1 - 1 / _RUN_LENGTH, exploration, live.architecture.check)
        values, made = live.prepared(runner), 0
        replay: collections.deque[tuple[Floats, Floats]] = collections.deque(maxlen=_REPLAYED)
        while not made or (made < most and not late()):
            live.weights[column] = trainer.scale
            replay.append(self._targets(runs.advance(values, _STEPS, situation.seed()), trainer, live.model.discount))
            points, targets = map(np.concatenate, zip(*replay, strict=True))
            trainer.train(points, targets, _USES * _RUNS * _STEPS, situation.rng)
            made += _RUNS * _STEPS
        self._states = runs.states()

    def _targets(self, backups: Backups, trainer: Trainer, discount: float) -> tuple[Floats, Floats]:
        """Each state's point, and its correction plus the errors that lie ahead on its run, with fading weights."""
        points = backups.points.reshape(-1, backups.points.shape[2])
        corrections = trainer.values(points).reshape(backups.residuals.shape)
        self._ends |= (backups.sequels == ENDED).any()
        # Without an end, the mean residual says only that all values are out by a constant, which changes no decision.
        residuals = backups.residuals - (0 if self._ends else backups.residuals.mean())
        sight = 1 - 1 / _HORIZONS[min(self._attempts, len(_HORIZONS) - 1)]
        errors = sight * (corrections + residuals) - corrections
        fading = _LAMBDA * sight * discount * (backups.sequels == GREEDY)
        for step in reversed(range(_STEPS - 1)):
            errors[:, step] += fading[:, step] * errors[:, step + 1]
        return points, (corrections + errors).ravel()


def _nominal_speed(situation: Situation) -> float:
    """Backups a second."""
    outcomes, parts = situation.fitted.architecture.outcomes_per_state, len(situation.fitted.recipe.hinges)
    return _OUTCOMES_PER_SECOND / (outcomes + _TRAINING_OUTCOMES) / (1 + parts / _CHEAP_PARTS)


def _untrained(situation: Situation) -> Network:
    fitted, seconds = Candidate("", situation.fitted, situation.fitted), _SAMPLING_SHARE * situation.budget.scale
    count = min(_STATES, math.ceil(2 * seconds * _nominal_speed(situation)))
    exploration = np.resize(np.array(_SAMPLED_EXPLORATION), RUNS)
    sample = situation.simulator.sample(fitted, count, seconds, exploration, situation.seed(), _RUN_LENGTH)
    points, axes = situation.points(sample.states), place_axes(situation)
    return Network.untrained(points, axes if Map.of(points, axes).size <= MOST_PLACES else (), situation.rng)


def _corrected(base: Greedy, network: Network, scale: float, model: Model, situation: Situation) -> Greedy:
    return base.with_feature(NAME, scale, base.recipe._replace(network=network), situation.request.features, model)
