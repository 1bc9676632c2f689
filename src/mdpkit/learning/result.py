"""A run of `learn` over listed states, and what it returns."""

import dataclasses
import time
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from mdpkit.bellman.storage.stored.operator import certificate_of
from mdpkit.errors import ModelError, UnseenWarning
from mdpkit.exact.evaluate import evaluate
from mdpkit.exact.solve import solve
from mdpkit.learning.curve import Point, episode_frame, pack_progress, unpack_progress, warn, warn_unconverged
from mdpkit.learning.experience import Experience, Implied
from mdpkit.learning.linear import LinearLearner
from mdpkit.learning.partial import PartialTable
from mdpkit.learning.sources import LiveSource, LogSource, Source
from mdpkit.learning.tabular import TabularLearner
from mdpkit.learning.worlds import SampledWorld
from mdpkit.model.arguments import check_count
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, frame_of, label_array
from mdpkit.model.mdp import MDP
from mdpkit.model.outline import Outline
from mdpkit.model.terms import signed
from mdpkit.native.archive import Archive
from mdpkit.native.packing import Fields, pack_labels, pack_outline, unpack_labels, unpack_outline
from mdpkit.policy.base import Policy
from mdpkit.policy.table import TablePolicy
from mdpkit.results.result import ListedResult
from mdpkit.results.sampling import Sampled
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
_SMALL = 20_000  # transitions of a model on which the policy is evaluated at each point of the curve
_UPDATES_PER_TRANSITION = 50  # between two points, that make up for evaluating it on a larger one

# Whether a run warns that it has not converged rests on these.
_MATERIAL_LOSS, _MATERIAL_ERROR = 0.02, 0.1  # relative to the values
_RECENT = 0.25  # of the samples, which should have changed little

_ROUNDED_UP = 1 + 1e-15  # covers the subtraction in a bound; soundness rests on it
_SAVED = "method", "seed", "steps", "converged", "lower", "upper", "error_bound", "loss_bound", "sampling"


class Learning(ListedResult, Sampled):
    """Learnt Q-factors, with their greedy policy. Arrays follow `states`. A state where no action was tried has none.

    Attributes:
        curve: A `Point` for each stage of the run.
        converged: False if the run ended with a warning that it had not.
        lower, upper: Proven bounds on the optimal value. None, like all bounds, unless the model is known.
        error_bound: No entry of `value` is further than this from optimal.
    """

    _public: ClassVar[tuple[str, ...]] = (
        *("coefficients", "converged", "curve", "episodes", "error_bound", "loss_bound", "lower", "method", "pairs"),
        *("q", "resume", "seed", "steps", "unseen", "upper"),
    )
    _ON_DEMAND = ("coefficients", "loss_bound", "pairs", "unseen")
    file_kind = "learnt table"

    lower: Floats | None = None
    upper: Floats | None = None
    error_bound: float | None = None

    def __init__(
        self, origin: MDP | Source, learner: TabularLearner | LinearLearner | None, method: str, seed: int
    ) -> None:
        """Without a `learner`, the model that the samples imply is solved."""
        self.method, self.seed = method, seed
        self.steps = 0
        self.curve: list[Point] = []
        self._learner = learner
        self._source = origin if isinstance(origin, Source) else None
        self._episodes = self._source.episodes if self._source else []
        self._replayed = self._greedy = np.empty(0, np.int64)
        self._feasible: Any = None
        if isinstance(origin, MDP):
            assert learner is not None
            self.mdp = self._model = origin
            learner.use(origin, origin.state_labels, None)

    def resume(self, steps: int | None = None, points: int = 30) -> Self:
        """Learn on, in place, and return this run. A loaded or unpickled copy cannot resume.

        Args:
            steps: How many more samples to learn from; by default as many as `learn` takes.
            points: How many to add to `curve`, for a table learnt from a model or a log.
        """
        if "_learner" not in vars(self):
            raise ModelError("A loaded or unpickled run does not hold its samples or its model. Resume the original.")
        check_count("points", points)
        check_count("steps", steps)
        began = time.perf_counter() - (self.curve[-1].seconds if self.curve else 0)
        live = self._source if isinstance(self._source, LiveSource) else None
        if self._source is None:
            self._model.stored()
        elif not live and not self.steps:
            self._use(self._source.implied())
        if isinstance(self._source, LogSource) and self._learner is None:
            steps, self.steps = self._source.rows, 0
        steps = int(steps or (_SAMPLES if live else self._enough_updates()))
        end, earlier = self.steps + steps, None
        for part in self._parts(steps, points, live=live is not None):
            if live and end - self.steps >= _RECENT * steps and len(self._greedy):
                earlier = self._replayed[self._greedy], len(live.experience.states)
            self.steps += part
            if live:
                live.gather(max(self.steps - live.steps, 0), self._greedy_in(live.experience))
                self._use(live.implied())
                part = max(part, int(self._enough_updates() / 2 / _EPOCHS))
            earned = self._advance(part, last=self.steps == end)
            seconds = time.perf_counter() - began
            self.curve.append(Point(self.steps, seconds, float(self.value.mean()), self.error_bound, earned))
        self._conclude(live, earlier)
        return self

    def _advance(self, updates: int, *, last: bool) -> float | None:
        """Returns what the policy then earns, unless that would take longer to find than the updates did."""
        model, learner = self._model, self._learner
        if learner:
            learner.advance(updates)
        if learner is None or (last and self._source and isinstance(learner, TabularLearner)):
            solution = solve(model)
            self._read_off(
                signed(solution.q_in(model), self.sense), solution.table.rows_in(model).successor.astype(np.int64)
            )
            self.find_sampling = lambda: solution.sampling
            self.chosen_by = solution.chosen_by
            return self._from_start(solution.value)
        self._read_off(learner.q.copy(), model.best_pairs(learner.q))
        if last or model.n_transitions < max(_SMALL, updates / _UPDATES_PER_TRANSITION):
            self._earned = self._value_of_pairs(self._greedy)
            return self._from_start(self._earned)
        return None

    def _conclude(self, live: LiveSource | None, earlier: tuple[Ints, int] | None) -> None:
        """`earlier` has the greedy pairs, and the number of states, from before the last part of the samples."""
        dead_ends = self._source.dead_ends() if self._source else []
        if live and isinstance(live.world, SampledWorld):
            still_growing = dead_ends or earlier is None or len(live.experience.states) > earlier[1]
            self._feasible = live.world.sampler.actions if still_growing else None
        if dead_ends:
            warn(
                f"No action was tried in {len(dead_ends):,} of the states reached, such as {dead_ends[0]!r}, so the "
                "policy shuns them. Give more samples or, where a log ends there, name them in terminal=.",
                UnseenWarning,
            )
        doubt = self._doubt(earlier[0] if earlier else None)
        self.converged = doubt is None
        if doubt:
            warn_unconverged(self.steps, doubt)

    def _doubt(self, earlier: Ints | None) -> str | None:
        model = self._model
        if isinstance(self._learner, LinearLearner):
            return "the policy was still improving" if self._learner.improving else None
        if self._source is None:
            best = solve(model)
            size = np.abs(best.value).max() + best.error_bound / _MATERIAL_LOSS
            loss, error = np.abs(self._earned - best.value).max(), np.abs(self.value - best.value).max()
            if loss > _MATERIAL_LOSS * size or error > _MATERIAL_ERROR * size:
                return f"the policy loses up to {loss:.3g}, and the values are off by up to {error:.3g}"
        elif earlier is not None:
            preference = 2.0 * np.isin(self._replayed, earlier)
            preference[self._greedy] += 1
            values = self._value_of_pairs(self._greedy), self._value_of_pairs(model.best_pairs(preference))
            now, before = map(self._from_start, values)
            if abs(now - before) > _MATERIAL_ERROR * max(abs(now), _MATERIAL_ERROR * np.abs(values[0]).max()):
                return f"the last of them changed the policy's value from {before:.4g} to {now:.4g}"
        return None

    def _value_of_pairs(self, pairs: Ints) -> Floats:
        model = self._model
        return evaluate(model, TablePolicy.of_codes(model, model.action_labels, model.action_code[pairs])).value

    def _from_start(self, values: Floats) -> float:
        own = values[: self.mdp.n_states]
        return float(own.mean() if self.mdp.start is None else self.mdp.start @ own)

    @property
    def episodes(self) -> "pl.DataFrame":
        """A row for each episode: the steps so far, its length, its plain total, and whether it was greedy."""
        return episode_frame(self._episodes)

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
            return self._source.unseen()
        assert self._learner is not None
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
        figures = {"value": self.value} | bounds | self.sampling_columns()
        return frame_of(self.policy_columns(np.arange(self.mdp.n_states), figures))

    def _parts(self, steps: int, points: int, *, live: bool) -> list[int]:
        """The steps between two points of the curve."""
        if not (live or isinstance(self._learner, TabularLearner)):
            return [steps]  # they are solved at once, or the rounds are planned over them all
        shares = np.linspace(0, 1, _EPOCHS + 1) ** 2 if live else np.r_[0, np.geomspace(1, _FIRST_POINT, points)]
        parts: list[int] = np.diff(np.unique(np.ceil(shares * steps))).astype(int).tolist()
        return parts

    def _read_off(self, q: Floats, greedy: Ints) -> None:
        """Renew the values, the policy and the bounds."""
        model = self._model
        self._q, self._greedy = q, greedy
        self._rewards = model.terminal_reward.copy()
        self._rewards[~model.terminal] = self._q[self._greedy]
        for name in (*self._ON_DEMAND, "_bare", "table", "policy", "sampling"):
            vars(self).pop(name, None)
        if self._source is None:
            bounds = [signed(bound, self.sense) for bound in self._enclosure(self._rewards)]
            self.lower, self.upper = np.minimum(*bounds), np.maximum(*bounds)
            self.error_bound = float(np.abs(np.array(bounds) - self.value).max()) * _ROUNDED_UP

    def _find_policy(self) -> TablePolicy:
        table = PartialTable.of_codes(self.mdp, self._model.action_labels, self._model.action_code[self._greedy])
        return dataclasses.replace(table, feasible=self._feasible)

    def for_model(self, model: Model | MDP) -> Policy:
        return self.bare().for_model(model)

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

    def _use(self, implied: Implied) -> None:
        """Work on the model of all that has been seen from now on."""
        model, states, pairs, _ = implied
        before = np.full(max(pairs.max(), self._replayed.max(initial=0)) + 1, -1)
        before[self._replayed] = np.arange(len(self._replayed))
        self._model, self._replayed = model, pairs
        if self._learner:
            self._learner.use(model, states, before[pairs])
        n = len(states)
        start = None if model.start is None else model.start[:n]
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

    def packed(self) -> Fields:
        fields = pack_outline(self.mdp, self.table.actions) | pack_progress(self.curve, self._episodes)
        fields |= {name: getattr(self, name) for name in _SAVED}
        fields |= {"policy": self.table.likeliest, "value": self.value, "q": self.q()}
        lists = {"pairs": self.pairs, "unseen": self.unseen, "fitted": list(self.coefficients or ())}
        for name, labels in lists.items():
            fields |= pack_labels(Labels(name, label_array(labels)), name) if labels else {}
        return fields | {"coefficients": self.coefficients and np.array(list(self.coefficients.values()))}

    @classmethod
    def unpacked(cls, archive: Archive) -> Self:
        def listed(name: str) -> list[Any]:
            labels = unpack_labels(archive, name, name) if name in archive else Labels(name, 0)
            return labels.listed(np.arange(len(labels)))

        run = cls.__new__(cls)
        run.mdp = mdp = unpack_outline(archive)
        vars(run).update({name: archive[name] for name in _SAVED}, pairs=listed("pairs"), unseen=listed("unseen"))
        run.curve, run._episodes = unpack_progress(archive)
        run._rewards = signed(archive.array("value", "f", mdp.n_states), mdp.sense)
        run._q = signed(archive.array("q", "f", len(run.pairs)), mdp.sense)
        codes = archive.array("policy", "i", mdp.n_states)[~mdp.terminal]
        run._bare = PartialTable.of_codes(mdp, mdp.action_labels, codes)
        fitted = listed("fitted")
        run.coefficients = dict(zip(fitted, archive["coefficients"], strict=True)) if fitted else None
        return run

    def _pickled(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in self._ON_DEMAND}
        kept = super()._pickled() | figures | {"_bare": self.bare()} | self.pickled_sampling()
        return {name: value for name, value in kept.items() if name not in ("_learner", "_model", "_source")}

    def __repr__(self) -> str:
        bound = "no bound without a model" if self.error_bound is None else f"error at most {self.error_bound:.2g}"
        if worth := self.sampling_summary():
            return f"<Learning: {self.mdp.n_states:,} states, from a log; the policy is {worth}>"
        rule = f"{self.method} rule, " if self.error_bound is not None else ""
        return f"<Learning: {self.mdp.n_states:,} states, {rule}{self.steps:,} steps, {bound}>"
