"""What `learn` returns."""

import time
import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from mdpkit.bellman.storage.stored.operator import certificate_of
from mdpkit.errors import ModelError, UnseenWarning
from mdpkit.exact.evaluate import evaluate
from mdpkit.learning.experience import Experience
from mdpkit.learning.linear import LinearLearner
from mdpkit.learning.sources import LogSource, Source
from mdpkit.learning.tabular import TabularLearner
from mdpkit.model.arguments import check_count
from mdpkit.model.labels import Labels, frame_of
from mdpkit.model.mdp import MDP
from mdpkit.model.outline import Outline
from mdpkit.model.terms import signed, start_distribution
from mdpkit.policy.table import TablePolicy
from mdpkit.results.result import ListedResult
from mdpkit.runtime.jit import Floats, Ints

if TYPE_CHECKING:
    import polars as pl

# The default effort. Only speed, and how near the answer comes, rest on these.
_EPOCHS = 50  # of gathering and replaying
_SAMPLES = 1_000_000  # from a function or an environment
_SETTLING = 40  # updates of each pair, times 1/(1 - α)²
_LEAST_UPDATES, _LEAST_PER_PAIR = 1_000_000, 10
_MOST_UPDATES, _MOST_LINEAR_UPDATES = 200_000_000, 20_000_000
_FIRST_POINT = 1e-4  # of the curve, as a share of the steps

_ROUNDED_UP = 1 + 1e-15  # covers the subtraction in a bound; soundness rests on it


class Point(NamedTuple):
    """One entry of a learning curve."""

    steps: int
    seconds: float
    mean_value: float
    error_bound: float | None


class Learning(ListedResult):
    """Learnt Q-factors, with their greedy policy. Arrays follow `states`. A state where no action was tried has none.

    Attributes:
        curve: (steps, seconds, mean_value, error_bound) along the way.
        lower, upper: Proven bounds on the optimal value. None, like all bounds, unless the model is known.
        error_bound: No entry of `value` is further than this from optimal.
    """

    _public: ClassVar[tuple[str, ...]] = (
        *("coefficients", "curve", "error_bound", "loss_bound", "lower", "method", "pairs", "q", "resume", "seed"),
        *("steps", "unseen", "upper"),
    )
    _ON_DEMAND = ("coefficients", "loss_bound", "pairs", "unseen")

    lower: Floats | None = None
    upper: Floats | None = None
    error_bound: float | None = None

    def __init__(self, origin: MDP | Source, learner: TabularLearner | LinearLearner, method: str, seed: int) -> None:
        self.method, self.seed = method, seed
        self.steps = 0
        self.curve: list[Point] = []
        self._learner = learner
        self._source = origin if isinstance(origin, Source) else None
        self._replayed = np.empty(0, np.int64)
        if isinstance(origin, MDP):
            self._use(origin, origin.state_labels)

    def resume(self, steps: int | None = None, points: int = 30) -> Self:
        """Learn on, in place, and return this run. An unpickled copy cannot resume.

        Args:
            steps: How many more samples to learn from; by default as many as `learn` takes.
            points: How many to add to `curve`, for a table learnt from a model or a log.
        """
        if "_learner" not in vars(self):
            raise ModelError("An unpickled run does not hold its samples or its model. Resume the original.")
        check_count("points", points)
        check_count("steps", steps)
        began = time.perf_counter() - (self.curve[-1].seconds if self.curve else 0)
        live = None if isinstance(self._source, LogSource) else self._source
        if self._source is None:
            self._model.stored()
        elif not live and not self.steps:
            self._rebuild_replay(self._source.experience)
        steps = int(steps or (_SAMPLES if live else self._enough_updates()))
        end = self.steps + steps
        for part in self._parts(steps, points, live=live is not None):
            self.steps += part
            updates = part
            if live:
                live.gather(part, self._greedy_in(live.experience))
                self._rebuild_replay(live.experience)
                updates = max(part, int(self._enough_updates() / 2 / (1 if self.steps == end else _EPOCHS)))
            self._learner.advance(updates)
            self._read_off()
            seconds = time.perf_counter() - began
            self.curve.append(Point(self.steps, seconds, float(self.value.mean()), self.error_bound))
        if self._source and (dead_ends := self._source.experience.dead_ends()):
            warnings.warn(
                f"No action was tried in {len(dead_ends):,} of the states reached, such as {dead_ends[0]!r}, so the "
                "policy shuns them. Give more samples or, where a log ends there, name them in terminal=.",
                UnseenWarning,
                stacklevel=3,
            )
        return self

    @property
    def value(self) -> Floats:
        value: Floats = signed(self._rewards, self.sense)[: self.mdp.n_states]
        return value

    def q(self) -> Floats:
        """The Q-factor of each of `pairs`."""
        return np.array(signed(self._q, self.sense))

    @cached_property
    def pairs(self) -> list[tuple[Any, Any]]:
        """The (state, action) of each entry of `q()`: a known model's pairs, or else those seen."""
        states = self.mdp.state_labels.listed(self._model.state_codes())
        return list(zip(states, self._model.action_labels.listed(self._model.action_code), strict=True))

    @cached_property
    def unseen(self) -> list[tuple[Any, Any]]:
        """The (state, action) pairs that were never sampled."""
        if self._source is not None:
            return self._source.experience.unseen()
        return [self.pairs[pair] for pair in np.flatnonzero(self._learner.updates == 0)]

    @cached_property
    def coefficients(self) -> dict[Any, Floats] | None:
        """With features, their weights for each action."""
        learner = self._learner
        if not isinstance(learner, LinearLearner):
            return None
        actions = self._model.action_labels.listed(learner.actions)
        return dict(zip(actions, signed(learner.coefficients, self.sense), strict=True))

    @cached_property
    def loss_bound(self) -> float | None:
        """The most that `policy` can lose in any state. It takes an exact evaluation, made on first use."""
        if self._source:
            return None
        result = evaluate(self._model, self)
        earned = signed(result.value, self.sense)
        best = np.minimum(self._enclosure(earned)[1], self._enclosure(self._rewards)[1])
        return float((best - earned).max()) * _ROUNDED_UP + result.error_bound

    def to_frame(self) -> "pl.DataFrame":
        """A Polars frame with a row per state."""
        bounds = {} if self.lower is None or self.upper is None else {"lower": self.lower, "upper": self.upper}
        return frame_of(self.policy_columns(np.arange(self.mdp.n_states), {"value": self.value} | bounds))

    def _parts(self, steps: int, points: int, *, live: bool) -> list[int]:
        """The steps between two points of the curve."""
        if isinstance(self._learner, LinearLearner) and not live:
            return [steps]  # it plans its rounds over them all
        shares = np.linspace(0, 1, _EPOCHS + 1) ** 2 if live else np.r_[0, np.geomspace(1, _FIRST_POINT, points)]
        parts: list[int] = np.diff(np.unique(np.ceil(shares * steps))).astype(int).tolist()
        return parts

    def _read_off(self) -> None:
        """Renew the values, the policy and the bounds from the learner's Q-factors."""
        model = self._model
        self._q = self._learner.q.copy()
        self._greedy = model.best_pairs(self._q)
        self._rewards = model.terminal_reward.copy()
        self._rewards[~model.terminal] = self._q[self._greedy]
        for name in (*self._ON_DEMAND, "_bare", "table", "policy"):
            vars(self).pop(name, None)
        if self._source is None:
            bounds = [signed(bound, self.sense) for bound in self._enclosure(self._rewards)]
            self.lower, self.upper = np.minimum(*bounds), np.maximum(*bounds)
            self.error_bound = float(np.abs(np.array(bounds) - self.value).max()) * _ROUNDED_UP

    def _find_policy(self) -> TablePolicy:
        return TablePolicy.of_codes(self.mdp, self._model.action_labels, self._model.action_code[self._greedy])

    def _enclosure(self, rewards: Floats) -> list[Floats]:
        backup, offset, *_ = certificate_of(self._model, rewards)
        return [backup.value + np.where(self._model.terminal, 0, shift) for shift in offset]

    def _enough_updates(self) -> int:
        """The step sizes need about 1/(1 - α)² updates of each pair to settle."""
        model = self._model
        most = _MOST_LINEAR_UPDATES if isinstance(self._learner, LinearLearner) else _MOST_UPDATES
        wanted = round(_SETTLING * model.n_pairs / (1 - model.discount) ** 2)
        return int(np.clip(wanted, _LEAST_UPDATES, max(most, _LEAST_PER_PAIR * model.n_pairs)))

    def _greedy_in(self, experience: Experience) -> dict[int, int]:
        pairs = self._replayed[self._greedy].tolist() if len(self._replayed) else []
        return {experience.pairs[pair][0]: pair for pair in pairs}

    def _rebuild_replay(self, experience: Experience) -> None:
        """Replay all that has been seen from now on."""
        before = np.full(len(experience.pairs), -1)
        before[self._replayed] = np.arange(len(self._replayed))
        model, states, self._replayed = experience.replay()
        self._use(model, states, before[self._replayed])
        n = len(states)
        start = start_distribution(experience.starts or None, states, normalize=True)
        counts = model.n_pairs, model.n_transitions
        self.mdp = Outline(
            states,
            model.terminal_reward[:n],
            start,
            model.discount,
            model.sense,
            model.terminal[:n],
            counts,
            model.action_labels,
        )

    def _use(self, model: MDP, states: Labels, before: Ints | None = None) -> None:
        """`states` name the model's first states. `before` has each pair's number in the last model, or -1."""
        self.mdp = self._model = model
        self._learner.use(model, states, before)

    def _pickled(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in self._ON_DEMAND}
        kept = super()._pickled() | figures | {"_bare": self.bare()}
        return {name: value for name, value in kept.items() if name not in ("_learner", "_model", "_source")}

    def __repr__(self) -> str:
        bound = "no bound without a model" if self.error_bound is None else f"error at most {self.error_bound:.2g}"
        return f"<Learning: {self.mdp.n_states:,} states, {self.method} rule, {self.steps:,} steps, {bound}>"
