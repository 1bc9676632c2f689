"""What `learn` returns when it fits features to kept samples."""

import dataclasses
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.features.builders import FeaturesLike
from mdpkit.learning.curve import Episode, Point, episode_frame, pack_progress, unpack_progress, warn_unconverged
from mdpkit.learning.fitted.memory import Memory
from mdpkit.learning.fitted.offline import Outcome
from mdpkit.learning.fitted.online import OnlineLearner
from mdpkit.learning.fitted.policy import GivenFeatures, LinearPolicy
from mdpkit.learning.worlds import ArrayForm, Environment, SampledWorld, World, actions_of
from mdpkit.model.arguments import check_count
from mdpkit.model.display import ROWS_SHOWN, Tabular
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels, frame_of, joined_columns, label_array
from mdpkit.model.lattice import encode_objects
from mdpkit.model.mdp import MDP
from mdpkit.model.sampler import Sampler
from mdpkit.model.terms import Sense, signed
from mdpkit.native.archive import Archive
from mdpkit.native.packing import Fields, pack_labels, unpack_labels
from mdpkit.planning.features import Recipe
from mdpkit.policy.base import Policy
from mdpkit.policy.table import action_columns
from mdpkit.results.result import Result
from mdpkit.results.sampling import described
from mdpkit.runtime.jit import Array, Floats

if TYPE_CHECKING:
    import polars as pl

DEFAULT_STEPS = 200_000
_STATES_SHOWN = 2000
_SAVED = "discount", "sense", "seed", "steps", "estimate", "source", "converged", "_start_value"


class FeatureLearning(Result, Tabular):
    """A learnt policy that acts in any state. Arrays follow `states`, which are up to 2,000 of those visited.

    Attributes:
        estimate, interval: The policy's discounted value from the start, and its 95% interval.
        source: Where those come from.
        converged: False if the run ended with a warning that it had not.
        curve: A `Point` for each round.
    """

    _public: ClassVar[tuple[str, ...]] = (
        *("coefficients", "converged", "curve", "episodes", "estimate", "interval", "pairs", "policy", "q", "restore"),
        *("resume", "seed", "source", "steps", "value"),
    )
    file_kind = "learning"
    method = "features"
    lower = upper = error_bound = loss_bound = None

    discount: float
    sense: Sense = "max"
    seed: int
    steps: int
    curve: list[Point]
    _episodes: list[Episode]
    _learner: tuple[OnlineLearner, World] | None = None
    _extremes: Labels | None = None
    _lacking: Fields | None = None
    """The fields of a file, until the user's code that it needs has been given."""

    @classmethod
    def of_log(cls, outcome: Outcome, memory: Memory, discount: float, sense: Sense, seed: int, seconds: float) -> Self:
        run = cls()
        run.discount, run.sense, run.seed, run.steps = discount, sense, seed, len(memory.rewards)
        run._episodes = []
        run._take(outcome, memory)
        run.curve = [Point(run.steps, seconds, float(run.value.mean()), None, run.estimate)]
        return run

    @classmethod
    def of_world(cls, learner: OnlineLearner, world: World, seed: int) -> Self:
        run = cls()
        run.discount, run.sense, run.seed, run._learner = world.discount, world.sense, seed, (learner, world)
        return run

    def resume(self, steps: int | None = None) -> Self:
        """Take `steps` more steps, by default 200,000, in place; and return this run. A copy cannot resume."""
        if self._learner is None:
            raise ModelError("Only a run that still holds its environment, sampler or model can resume.")
        check_count("steps", steps)
        learner, world = self._learner
        outcome = learner.advance(int(steps or DEFAULT_STEPS))
        self.steps, self.curve, self._episodes = learner.steps, learner.curve, learner.episodes
        feasible = world.sampler.actions if isinstance(world, SampledWorld) else None
        form = world.form if isinstance(world, Environment) else None
        policy = dataclasses.replace(outcome.policy, feasible=feasible, form=form)
        self._take(outcome._replace(policy=policy), learner.problem.memory)
        return self

    def _take(self, outcome: Outcome, memory: Memory) -> None:
        self._policy, self.source, self.converged = outcome.policy, outcome.source, outcome.doubt is None
        self.estimate: float = signed(outcome.estimate, self.sense)
        low, high = sorted(signed(end, self.sense) for end in outcome.interval)
        self.interval = low, high
        self._same_actions = len(memory.menus) == 1
        self.visited = encode_objects("state", memory.states[:: 1 + len(memory.states) // _STATES_SHOWN], exact=True)[0]
        starts = memory.starts[:: 1 + len(memory.starts) // _STATES_SHOWN]
        self._start_value = float(np.mean([self.value_of(state) for state in starts]))
        vars(self).pop("_listing", None)
        if outcome.doubt:
            warn_unconverged(self.steps, outcome.doubt)

    def action(self, state: Any) -> Any:
        """The best action in `state`, which may be an environment's observation; None in a terminal state."""
        return self.bare().action(state)

    def value_of(self, state: Any) -> float:
        """The fitted value of `state`. It guides the policy; `estimate` tells better what that earns."""
        return float(signed(self.bare().value_of(state), self.sense))

    def values_for(self, states: Labels, name: str) -> Floats:
        return np.array([self.value_of(state) for state in states.listed(np.arange(len(states)))])

    @property
    def start_value(self) -> float:
        return self._start_value

    @property
    def states(self) -> Array:
        return self.visited.array

    @property
    def value(self) -> Floats:
        """The fitted value of each of `states`."""
        return self._listing[1]

    @property
    def policy(self) -> Array:
        """The action in each of `states`."""
        return label_array(self._listing[0])

    @property
    def pairs(self) -> list[tuple[Any, Any]]:
        """The (state, action) of each entry of `q()`."""
        return [(state, action) for state in self._listed() for action in self.bare().actions_in(state)]

    def q(self) -> Floats:
        """The fitted Q-factor of each of `pairs`."""
        policy = self.bare()
        q: Floats = signed(np.concatenate([policy.q(s, policy.actions_in(s)) for s in self._listed()]), self.sense)
        return q

    @property
    def coefficients(self) -> dict[Any, Floats]:
        """The weights of the features in each action's Q-factor."""
        return dict(zip(self.bare().actions, signed(self.bare().weights, self.sense), strict=True))

    @property
    def episodes(self) -> "pl.DataFrame":
        """A row for each episode: the steps so far, its length, its plain total, and whether it was greedy."""
        return episode_frame(self._episodes)

    def to_frame(self) -> "pl.DataFrame":
        """A Polars frame with the action and the fitted value of each of `states`."""
        return frame_of(self.columns(len(self.visited)))

    def columns(self, count: int) -> dict[str, Array]:
        actions = action_columns(*encode_objects("action", self._listing[0][:count], exact=True))
        return joined_columns(self.visited.columns(np.arange(count)), actions, {"value": self.value[:count]})

    def head(self) -> tuple[dict[str, Array], int]:
        return (
            ({"state": self.states[:0]}, 0)
            if self._lacking
            else (self.columns(min(ROWS_SHOWN, len(self.visited))), len(self.visited))
        )

    def _listed(self) -> list[Any]:
        return self.visited.listed(np.arange(len(self.visited)))

    @cached_property
    def _listing(self) -> tuple[list[Any], Floats]:
        policy = self.bare()
        return [policy.best(s, policy.actions_in(s)) for s in self._listed()], self.values_for(self.visited, "states")

    def bare(self) -> LinearPolicy:
        if self._lacking:
            self._ask_for("features" if "hinges" not in self._lacking else "source")
        return self._policy

    def for_model(self, model: Model | MDP) -> Policy:
        return self.restore(model).bare().for_model(model)

    def packed(self) -> Fields:
        if self._lacking:
            return self._lacking
        policy = self._policy
        fields = {name.lstrip("_"): getattr(self, name) for name in _SAVED} | pack_labels(self.visited, "visited")
        fields |= {"interval": np.array(self.interval), "same_actions": self._same_actions}
        fields |= pack_progress(self.curve, self._episodes)
        fields |= {"weights": policy.weights, "form": policy.form}
        fields |= pack_labels(Labels("action", label_array(policy.actions)), "actions")
        if isinstance(policy.features, Recipe):
            return fields | {"hinges": policy.features.hinges, "embedded": policy.features.embedded}
        return fields | pack_labels(policy.features.extremes, "extremes") | {"value": self.value[:ROWS_SHOWN]}

    @classmethod
    def unpacked(cls, archive: Archive) -> Self:
        run = cls()
        vars(run).update({name: archive[name.lstrip("_")] for name in _SAVED})
        run.interval = tuple(archive.array("interval", "f", 2).tolist())
        run.curve, run._episodes = unpack_progress(archive)
        run.visited, run._same_actions = unpack_labels(archive, "visited", "state"), archive["same_actions"]
        actions, made = unpack_labels(archive, "actions", "action"), "hinges" in archive
        hinges = archive.array("hinges", "f", -1, -1) if made else np.empty((0, 0))
        weights = archive.array("weights", "f", len(actions), len(hinges) + 2 * hinges.shape[1] if made else -1)
        recipe = Recipe(not made, 1, hinges, made and archive["embedded"])
        form = archive["form"] and ArrayForm(*archive["form"])
        run._policy = LinearPolicy(recipe, tuple(actions.listed(np.arange(len(actions)))), weights, None, form)
        run._extremes = None if made else unpack_labels(archive, "extremes", "state")
        run._lacking = None if made and run._same_actions else archive.fields()
        return run

    def restore(self, source: Model | MDP | Sampler | None = None, features: "FeaturesLike | None" = None) -> Self:
        """A loaded run, with the code that a file cannot hold.

        Args:
            source: The model or the sampler, if the feasible actions differ between states.
            features: Those that were given to `learn`, if any. They are checked against the file.
        """
        if not self._lacking:
            return self
        changes: dict[str, Any] = {}
        if not self._same_actions:
            source = source or self._ask_for("source")
            changes["feasible"] = source.actions if isinstance(source, Sampler) else actions_of(source)
        if self._extremes is not None:
            if features is None:
                self._ask_for("features")
            changes["features"] = GivenFeatures(features, self._extremes, source if isinstance(source, Model) else None)
        run = type(self)()
        vars(run).update(vars(self), _policy=dataclasses.replace(self._policy, **changes), _lacking=None)
        if self._extremes is not None and not (
            len(changes["features"].basis) == self._policy.weights.shape[1]
            and np.allclose(run.value[:ROWS_SHOWN], self._lacking["value"])
        ):
            raise ModelError("This run was learnt with other features. Restore it with its own.")
        return run

    def _ask_for(self, argument: str) -> NoReturn:
        what = "your features" if argument == "features" else "the function that gives each state's actions"
        raise ModelError(f"A file cannot hold {what}. Call .restore({argument}=...) on the loaded run.")

    def _pickled(self) -> dict[str, Any]:
        return super()._pickled() | {"_learner": None}

    def __repr__(self) -> str:
        worth = described(self.estimate, self.interval)
        return f"<FeatureLearning: {self.steps:,} steps; the policy is worth {worth}, {self.source}>"
