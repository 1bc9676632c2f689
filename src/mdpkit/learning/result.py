"""What `learn` returns."""

import time
import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mdpkit.bellman.certificate import certify
from mdpkit.bellman.storage.stored.operator import StoredOperator
from mdpkit.errors import UnseenWarning
from mdpkit.exact.evaluate import evaluate
from mdpkit.learning.linear import LinearLearner
from mdpkit.learning.sources import LogSource, Source
from mdpkit.learning.tabular import TabularLearner
from mdpkit.model.arguments import check_count
from mdpkit.model.labels import frame_of
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.runtime.jit import Array, Floats

if TYPE_CHECKING:
    import polars as pl

_EPOCHS = 50  # of gathering and replaying
_SAMPLES = 1_000_000  # from a function or an environment, by default
_LEAST_UPDATES, _MOST_UPDATES = 1_000_000, 200_000_000  # by default


class Point(NamedTuple):
    """One entry of a learning curve."""

    steps: int
    seconds: float
    mean_value: float
    error_bound: float | None


class Learning:
    """Learnt Q-factors, with their greedy policy. Arrays follow `states`, and are in the user's own sign."""

    def __init__(self, origin: MDP | Source, learner: TabularLearner | LinearLearner, method: str, seed: int) -> None:
        self.method, self.seed, self.steps = method, seed, 0
        self.curve: list[Point] = []
        self._learner, self._source = learner, origin if isinstance(origin, Source) else None
        self._replayed = np.empty(0, np.int64)
        if isinstance(origin, MDP):
            self._mdp, self._states = origin, origin.state_labels
            learner.use(origin, self._states) if isinstance(learner, LinearLearner) else learner.use(origin)

    def resume(self, steps: int | None = None, points: int = 30) -> "Learning":
        """Learn from more samples, in place. A table's curve gains that many `points`."""
        check_count("points", points)
        check_count("steps", steps)
        began = time.perf_counter() - (self.curve[-1].seconds if self.curve else 0)
        fresh = self._source is not None and not isinstance(self._source, LogSource)
        if isinstance(self._source, LogSource) and not self.steps:
            self._take_stock()
        steps = int(steps or (_SAMPLES if fresh else self._enough_updates()))
        end = self.steps + steps
        whole = isinstance(self._learner, LinearLearner) and not fresh  # it plans its rounds over all the steps
        shares = np.linspace(0, 1, _EPOCHS + 1) ** 2 if fresh else np.r_[0, np.geomspace(1, 1e-4, points)]
        for part in [steps] if whole else np.diff(np.unique(np.ceil(shares * steps))).astype(int).tolist():
            self.steps += part
            if self._source is not None and fresh:
                self._source.gather(part, self._greedy_in_experience())
                self._take_stock()
                part = max(part, int(self._enough_updates() * (0.5 if self.steps == end else 0.5 / _EPOCHS)))
            self._learner.advance(part)
            for name in ("_greedy", "_bounds", "loss_bound"):
                vars(self).pop(name, None)
            self.curve.append(
                Point(self.steps, time.perf_counter() - began, float(self.value.mean()), self.error_bound)
            )
        if self._source and (dead_ends := self._source.experience.dead_ends()):
            warnings.warn(
                f"No action was tried in {len(dead_ends):,} of the states reached, such as {dead_ends[0]!r}, so the "
                "policy shuns them. Give more samples or, where a log ends there, name them in terminal=.",
                UnseenWarning,
                stacklevel=3,
            )
        return self

    @property
    def states(self) -> Array:
        return self._states.array

    @property
    def pairs(self) -> list[tuple[Any, Any]]:
        """The (state, action) of each entry of `q()`: a known model's pairs, or else those seen."""
        mdp = self._mdp
        return list(zip(self._states.listed(mdp.state_codes()), mdp.action_labels.listed(mdp.action_code), strict=True))

    @property
    def unseen(self) -> list[tuple[Any, Any]]:
        """The (state, action) pairs that were never sampled."""
        if self._source is not None:
            return self._source.experience.unseen()
        learner = self._learner
        updates = learner.updates if isinstance(learner, LinearLearner) else learner.tables.updates
        return [pair for pair, n in zip(self.pairs, updates, strict=True) if not n] if not updates.all() else []

    def q(self) -> Floats:
        q: Floats = signed(self._learner.q, self._mdp.sense).copy()
        return q

    @property
    def coefficients(self) -> dict[Any, Floats] | None:
        """With features, their weights for each action."""
        if not isinstance(learner := self._learner, LinearLearner):
            return None
        return dict(
            zip(
                self._mdp.action_labels.listed(learner.actions),
                signed(learner.coefficients, self._mdp.sense),
                strict=True,
            )
        )

    @property
    def value(self) -> Floats:
        value: Floats = signed(self._rewards(), self._mdp.sense)[: len(self._states)]
        return value

    @property
    def policy(self) -> Array:
        """An action per state; where there is none, -1 or None as in a solution."""
        return self._mdp.policy_array(self._mdp.action_labels, self._mdp.action_code[self._greedy])[: len(self._states)]

    def value_of(self, state: Any) -> float:
        return float(self.value[self._states.position(state)])

    def action(self, state: Any) -> Any:
        """None in a terminal state, and in one where no action was tried."""
        mdp, position = self._mdp, self._states.position(state)
        if mdp.terminal[position]:
            return None
        return mdp.action_labels[mdp.action_code[self._greedy[self._greedy.searchsorted(mdp.first_pair[position])]]]

    @property
    def lower(self) -> Floats | None:
        """With `upper`, proven bounds on the optimal value. None, like all bounds, unless the model is known."""
        return None if self._source else np.minimum(*self._bounds)

    @property
    def upper(self) -> Floats | None:
        return None if self._source else np.maximum(*self._bounds)

    @property
    def error_bound(self) -> float | None:
        """No entry of `value` is further than this from optimal."""
        return None if self._source else float(np.abs(np.array(self._bounds) - self.value).max()) * (1 + 1e-15)

    @cached_property
    def loss_bound(self) -> float | None:
        """The most that `policy` can lose in any state. It takes an exact evaluation, made on first use."""
        if self._source:
            return None
        result = evaluate(self._mdp, self.policy)
        rewards = signed(result.value, self._mdp.sense)
        best = np.minimum(self._enclosure(rewards)[1], self._enclosure(self._rewards())[1])
        return float((best - rewards).max()) * (1 + 1e-15) + result.error_bound

    def to_frame(self) -> "pl.DataFrame":
        mdp, n = self._mdp, len(self._states)
        actions = mdp.action_labels.columns(mdp.action_code[self._greedy])
        columns = self._states.columns(np.arange(n)) | {name: mdp.by_state(a, None)[:n] for name, a in actions.items()}
        bounds = {} if self._source else {"lower": np.minimum(*self._bounds), "upper": np.maximum(*self._bounds)}
        return frame_of(columns | {"value": self.value} | bounds)

    @cached_property
    def _greedy(self) -> Array:
        return self._mdp.best_pairs(self._learner.q)

    def _rewards(self) -> Floats:
        rewards = self._mdp.terminal_reward.copy()
        rewards[~self._mdp.terminal] = self._learner.q[self._greedy]
        return rewards

    @cached_property
    def _bounds(self) -> list[Floats]:
        return [signed(bound, self._mdp.sense) for bound in self._enclosure(self._rewards())]

    def _enclosure(self, rewards: Floats) -> list[Floats]:
        operator = StoredOperator(self._mdp, None)
        backup, offset, *_ = certify(operator.backup(rewards), operator.discount, operator.has_terminals)
        return [backup.value + np.where(self._mdp.terminal, 0, shift) for shift in offset]

    def _enough_updates(self) -> int:
        """The step sizes need about 1/(1 - α)² updates of each pair to settle."""
        mdp = self._mdp
        most = _MOST_UPDATES // (10 if isinstance(self._learner, LinearLearner) else 1)
        return int(
            np.clip(round(40 * mdp.n_pairs / (1 - mdp.discount) ** 2), _LEAST_UPDATES, max(most, 10 * mdp.n_pairs))
        )

    def _greedy_in_experience(self) -> dict[int, int]:
        assert self._source is not None
        pairs = self._replayed[self._greedy].tolist() if len(self._replayed) else []
        return {self._source.experience.pairs[pair][0]: pair for pair in pairs}

    def _take_stock(self) -> None:
        """Replay all that has been seen from now on."""
        assert self._source is not None
        before = np.full(len(self._source.experience.pairs), -1)
        before[self._replayed] = np.arange(len(self._replayed))
        self._mdp, self._states, self._replayed = self._source.experience.replay()
        if isinstance(self._learner, LinearLearner):
            self._learner.use(self._mdp, self._states)
        else:
            self._learner.use(self._mdp, before[self._replayed])

    def __repr__(self) -> str:
        bound = "no bound without a model" if self._source else f"error at most {self.error_bound:.2g}"
        return f"<Learning: {len(self._states):,} states, {self.method} rule, {self.steps:,} steps, {bound}>"
