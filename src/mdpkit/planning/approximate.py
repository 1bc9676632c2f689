"""`approximate`: check its arguments, and hand the work on."""

import dataclasses
import math
import numbers
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mdpkit.criteria.problem import CriterionName, criterion_of
from mdpkit.criteria.timed import timed
from mdpkit.errors import ConvergenceWarning, ModelError, SlowModelWarning
from mdpkit.features.basis import needs_stored_model
from mdpkit.features.builders import FeaturesLike
from mdpkit.model.arguments import check_count, check_model, check_setting, checked_seed
from mdpkit.model.axes import axis_length
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.sampler import Sampler
from mdpkit.planning import sampler
from mdpkit.planning.budget import Budget
from mdpkit.planning.job import Job
from mdpkit.planning.listing import plan_for_stored
from mdpkit.planning.plan import Plan
from mdpkit.planning.request import Request
from mdpkit.policy.reading import PolicyLike, is_uniform
from mdpkit.runtime.progress import Progress
from mdpkit.runtime.team import Communicator, Team, team_of

_GRID_STARTS = 1000  # drawn where a model has no start


def approximate(
    model: Model | MDP | Sampler,
    criterion: CriterionName | None = None,
    features: "FeaturesLike | None" = None,
    baselines: Iterable[PolicyLike] | Mapping[str, PolicyLike] = (),
    time_limit: float = 60,
    rounds: int | None = None,
    seed: int | None = None,
    *,
    progress: bool = False,
    threads: int | None = None,
    comm: "Communicator | None" = None,
) -> Plan:
    """A good policy for a model of any size, with nothing to tune, and an honest estimate of its worth.

    Several methods propose policies, and simulation keeps the best. If the states can be listed in a part of the time,
    the exact solver has its turn first, and the result has a proven bound on the optimum. Ctrl-C raises `Interrupted`,
    which holds the best plan so far.

    Args:
        model: A `Model`, whose states may be infinitely many; a `Sampler`; or a stored model, which is solved exactly.
            Policies are judged from its start or, if it has none, from all its states alike.
        criterion: "discounted", "total" or "average", as for `solve`.
        features: Functions of the state that you expect to matter. They are added to the automatic ones.
        baselines: Policies to beat, as a list or as {name: policy}. The result is not significantly worse than any.
        time_limit: Seconds, apart from compilation.
        rounds: A number of candidates to try. The clock then plays no part, and the same seed repeats the search
            exactly; `time_limit` only sets the size of a round.
        seed: Without one, a new one is drawn, and kept in the result.
        progress: Whether to show a line of progress.
        threads: How many to use; by default, all cores.
        comm: An mpi4py communicator. Each rank searches by itself, and all get the best that any has found.

    Example:
        >>> plan = mk.approximate(mk.gallery.queue(size=20, discount=0.9), seed=0)
        >>> plan.action(3), round(plan.score, 3), round(plan.bound, 3)
        (0, -0.464, -0.464)
    """
    check_setting("time_limit", time_limit, numbers.Real, math.ulp(0), "a number of seconds above 0")
    if time_limit is None or time_limit == math.inf:
        raise ValueError(f"time_limit must be a finite number of seconds; got {time_limit!r}.")
    check_count("rounds", rounds)
    check_count("threads", threads)
    source = model if isinstance(model, Sampler) else check_model(model, undiscounted=True)
    if isinstance(source, Sampler) or not source.clock:
        judged_by = criterion_of(source.discount, criterion)
    else:
        source, judged_by = timed(source, criterion, None)
    budget = Budget(float(time_limit), rounds)
    with team_of(comm) as team, budget.running(), Progress(wanted=progress and team.rank == 0) as line:
        request = Request(judged_by, features, _named(baselines), budget, team.broadcast(checked_seed(seed)), threads)
        plan = plan_for_stored(source, request) if isinstance(source, MDP) else _searched(source, request, team, line)
    plan.model = model
    if not isinstance(source, Sampler) and source.clock:
        plan.verdict = dataclasses.replace(plan.verdict, amount=source.clock.amount)
    if plan.margin == math.inf:
        warnings.warn(
            "The runs were too short to tell what this policy is worth: they had not ended or settled, and may never. "
            "Give more time; or name the states where the process ends in terminal=, or use a lower discount.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return plan


def _searched(source: Model | Sampler, request: Request, team: Team, line: Progress) -> Plan:
    if request.features is not None and needs_stored_model(request.features):
        raise ModelError(
            "features must be a function from a state to a list of numbers, or come from mk.features. "
            "Join several with mk.features.concatenate."
        )
    if isinstance(source, Model):
        return Job(_with_start(source.stepwise(), request.seed), request, team).run(line)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SlowModelWarning)  # it draws random numbers, and so never compiles
        drawing = sampler.true_model(source, np.random.default_rng([request.seed, team.rank, 1]))
        return Job(sampler.planning_model(source), request, team, drawing).run(line)


def _named(baselines: Any) -> dict[str, PolicyLike]:
    # A single policy over states with text labels looks like {name: policy}, but its values are actions.
    if isinstance(baselines, Mapping) and all(
        isinstance(name, str) and (is_uniform(own) or not isinstance(own, str | int | tuple))
        for name, own in baselines.items()
    ):
        return dict(baselines)
    several = isinstance(baselines, list | tuple | set | Iterator)
    named: dict[str, PolicyLike] = {}
    for number, policy in enumerate(baselines if several else [baselines], 1):
        name = policy if isinstance(policy, str) else getattr(policy, "__name__", "")
        named[name if name.isidentifier() and name not in named else f"baseline {number}"] = policy
    return named


def _with_start(model: Model, seed: int) -> Model:
    """A model that has only a grid is judged from states drawn evenly from it."""
    if model.start is not None:
        return model
    if model.grid_size() <= _GRID_STARTS:
        states = model.listed_grid().listed(np.arange(model.grid_size()))
    else:
        draw = random.Random(seed).randrange  # NumPy's stops at 64 bits
        parts = [[axis[draw(axis_length(axis))] for _ in range(_GRID_STARTS)] for axis in model.axes()]
        states = list(zip(*parts, strict=True)) if isinstance(model.some_state(), tuple) else parts[0]
    return model.replace(start=dict.fromkeys(states, 1 / len(set(states))))
