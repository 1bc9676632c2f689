"""MDPs with budgets on further costs, discounted or on average."""

import dataclasses
import math
import numbers
from collections.abc import Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import numpy as np

from mdpkit.criteria.criterion import Criterion
from mdpkit.criteria.season import posed
from mdpkit.errors import ModelError, NoValueError
from mdpkit.exact.average_budgets import best_mixture, long_run_shares, with_rewards
from mdpkit.exact.evaluate import evaluate
from mdpkit.exact.solve import solve
from mdpkit.methods.driver import Step
from mdpkit.methods.occupancy_program import OccupancyProgram, cost_unit
from mdpkit.model.arguments import check_model
from mdpkit.model.functions import Model
from mdpkit.model.labels import frame_of
from mdpkit.model.mdp import MDP, Payoffs
from mdpkit.model.terms import signed
from mdpkit.policy.reading import policy_rows, stored
from mdpkit.policy.table import TablePolicy
from mdpkit.results.result import ListedResult
from mdpkit.results.sampling import at_face_value, is_logged, sampling_figures
from mdpkit.results.solution import Evaluation, Solution
from mdpkit.runtime.jit import Floats, frozen

if TYPE_CHECKING:
    import polars as pl

_EXCESS = 1e-6  # of a budget, beyond which a result is refused; the promise to keep within budgets rests on it
_NEGLIGIBLE = 1e-12  # of the whole occupancy, below which a state counts as never visited
_TOO_FINE = (
    "A budget is too small beside its costs for the simplex method to resolve. Raise the limit, "
    "or forbid the costly actions outright."
)
_APART = (
    "The best use of the budgets divides the long run among sets of states that never reach each other, which no "
    "stationary policy can do. Use a discount near 1, or keep the model to one of those sets."
)


@dataclasses.dataclass(eq=False, repr=False)
class ConstrainedSolution(ListedResult):
    """A randomised policy that is best from the model's start among those within the budgets.

    Attributes:
        probabilities: Of taking each pair's action in its state.
        occupancy: The expected discounted number of visits to each pair, or on average its long-run share.
        evaluation: Of the policy, exactly. For a model of `from_log`, its `estimate` and `interval` allow for sampling;
            all other figures hold only in the counted model.
        used: The policy's exact use of each budget.
        shadow_prices: How much `start_value`, or `gain`, improves for a unit more of each budget.
        loss_bound: No policy within the budgets does better from the start by more than this.
    """

    _public: ClassVar[tuple[str, ...]] = (
        "evaluation",
        "gain",
        "loss_bound",
        "occupancy",
        "probabilities",
        "shadow_prices",
        "used",
    )

    probabilities: Floats
    occupancy: Floats
    evaluation: Evaluation
    used: dict[Any, float]
    shadow_prices: dict[Any, float]
    loss_bound: float
    _table: TablePolicy

    def __post_init__(self) -> None:
        table = self._table
        self.mdp, self._find_policy = self.evaluation.mdp, lambda: table

    @property
    def value(self) -> Floats:
        return self.evaluation.value

    @property
    def gain(self) -> float:
        """Under the average criterion, the policy's long-run average."""
        return self.evaluation.gain

    def own_criterion(self) -> Criterion | None:
        return self.evaluation.own_criterion()

    def as_solution(self) -> Solution:
        """Its policy with that policy's values, to be drawn."""
        own = self.evaluation
        return Solution(own.mdp, own.judged_by, own.enclosure, own.bare, "", [Step(0, 0.0, 0.0)], converged=True)

    def to_frame(self) -> "pl.DataFrame":
        """A row for each action that the policy may take, with its probability and its occupancy."""
        columns = self.policy_columns(np.flatnonzero(self.table.acting), {})
        return frame_of(columns | {"occupancy": self.occupancy[self.probabilities > 0]})

    def __repr__(self) -> str:
        if worth := self.evaluation.sampling_summary():
            return f"<ConstrainedSolution: within the budgets as the log counts them; the policy is {worth}>"
        score = (
            f"gain {self.gain:.6g}" if self.evaluation.criterion == "average" else f"start value {self.start_value:.6g}"
        )
        return f"<ConstrainedSolution: {score}, within {self.loss_bound:.2g} of the best>"


def solve_constrained(
    model: Model | MDP,
    budgets: Mapping[Hashable, tuple[Payoffs, float]],
    *,
    criterion: Literal["discounted", "average"] | None = None,
) -> ConstrainedSolution:
    """The best policy from the model's start that keeps within some budgets. It may have to randomise.

    Args:
        model: One that fits in memory. Under the discounted criterion it needs a start.
        budgets: {name: (costs, limit)}. Each limits the expected discounted sum of its costs, or their long-run
            average. They are a function of (state, action), or in any other form that `MDP.replace` takes. In
            continuous time they are per unit of time.
        criterion: For the payoffs and the budgets alike. By default it is the model's own, as for `solve`.

    Example:
        >>> mdp = mk.load("examples/machine.csv", discount=0.95, start="New")
        >>> limited = mk.solve_constrained(mdp, {"services": (lambda state, action: action == "service", 2.0)})
        >>> round(limited.used["services"], 6)
        2.0
    """
    given, judged_by = posed(check_model(model, undiscounted=True), None, criterion)
    if judged_by.name not in ("discounted", "average"):
        raise ModelError('Budgets need a discount below 1, or criterion="average".')
    if not (isinstance(budgets, Mapping) and all(map(_is_budget, budgets.values()))):
        raise ModelError("Give budgets as {name: (costs, limit)}, with a finite number for each limit.")
    mdp = at_face_value(stored(cast(Model | MDP, given)))
    plain = dataclasses.replace(mdp.stepwise(), terminal_reward=frozen(np.zeros(mdp.n_states)))
    costs = np.array([plain.replace(costs=own).payoffs for own, _ in budgets.values()]).reshape(-1, mdp.n_pairs)
    costs *= mdp.clock.weight if mdp.clock else 1.0
    accounts = {name: plain.replace(costs=own, by="pair") for name, own in zip(budgets, costs, strict=True)}
    limits = np.array([limit for _, limit in budgets.values()], float)

    result = (_averaged if judged_by.name == "average" else _discounted)(mdp, accounts, costs, limits)
    if is_logged(mdp):
        choose = partial(solve_constrained, budgets=budgets, criterion=criterion)
        result.evaluation.find_sampling = partial(sampling_figures, mdp, evaluate, result.evaluation, choose)
    return result


def _discounted(mdp: MDP, accounts: dict[Any, MDP], costs: Floats, limits: Floats) -> ConstrainedSolution:
    if mdp.start is None:
        raise ModelError("The best policy within budgets depends on the start. Give the model one with start=.")
    lp = OccupancyProgram(mdp, mdp.start, costs, limits)
    if (status := lp.program.run()) != "optimal":
        least = {name: solve(account).start_value for name, account in accounts.items()}
        if status != "infeasible" and (list(least.values()) <= limits).all():
            raise ModelError(_TOO_FINE)
        raise _infeasible(least)
    occupancy, _, prices = lp.solution()

    # Priced into the payoffs, the budgets give an ordinary MDP. It bounds the best value, and acts where x is 0.
    priced = solve(with_rewards(mdp, mdp.reward - prices @ costs))
    probabilities = np.zeros(mdp.n_pairs)
    probabilities[policy_rows(mdp, priced).successor] = 1
    state = mdp.state_codes()
    visits = np.bincount(state, occupancy, mdp.n_states)[state]
    np.divide(occupancy, visits, out=probabilities, where=visits > _NEGLIGIBLE * occupancy.sum())

    policy = _table(mdp, probabilities)
    used = {name: evaluate(account, policy).start_value for name, account in accounts.items()}
    for use, limit, own in zip(used.values(), limits, costs, strict=True):
        scale = abs(limit) or _EXCESS * cost_unit(own, 0, mdp.discount) / (1 - mdp.discount)
        if use > limit + _EXCESS * scale:
            raise ModelError(_TOO_FINE)
    best = signed(priced.start_value, mdp.sense) + priced.error_bound + prices @ limits
    occupancy *= mdp.clock.tick if mdp.clock else 1.0
    return _result(policy, occupancy, evaluate(mdp, policy), used, prices, best)


def _averaged(mdp: MDP, accounts: dict[Any, MDP], costs: Floats, limits: Floats) -> ConstrainedSolution:
    units = np.array([cost_unit(own, limit, 0.0) for own, limit in zip(costs, limits, strict=True)])
    if (mixture := best_mixture(mdp, costs, limits, units)) is None:
        raise _infeasible({name: solve(account, criterion="average").gain for name, account in accounts.items()})
    policy = _table(mdp, mixture.probabilities)
    occupancy = long_run_shares(mdp, policy)[mdp.state_codes()] * mixture.probabilities
    try:
        evaluation = evaluate(mdp, policy, criterion="average")
    except NoValueError:
        raise ModelError(_APART) from None
    used = costs @ occupancy
    if (used > limits + _EXCESS * units).any():
        raise ModelError(_APART)
    named = dict(zip(accounts, used.tolist(), strict=True))
    return _result(policy, occupancy, evaluation, named, mixture.prices, mixture.bound)


def _table(mdp: MDP, probabilities: Floats) -> TablePolicy:
    return TablePolicy(mdp.state_labels, mdp.first_pair, mdp.action_labels, mdp.action_code, probabilities)


def _result(
    policy: TablePolicy, occupancy: Floats, evaluation: Evaluation, used: dict[Any, float], prices: Floats, best: float
) -> ConstrainedSolution:
    """`best` bounds the reward of any policy within the budgets."""
    score = evaluation.gain if evaluation.criterion == "average" else evaluation.start_value
    loss = max(best - signed(score, evaluation.sense) + evaluation.error_bound, 0.0)
    shadow_prices = dict(zip(used, prices.tolist(), strict=True))
    assert policy.probability is not None
    return ConstrainedSolution(policy.probability, occupancy, evaluation, used, shadow_prices, float(loss), policy)


def _infeasible(least: dict[Any, float]) -> ModelError:
    needs = ", ".join(f"{name!r} {use:.6g}" for name, use in least.items())
    return ModelError(f"No policy keeps within the budgets. Each by itself needs at least: {needs}. Raise a limit.")


def _is_budget(budget: Any) -> bool:
    pair = isinstance(budget, tuple | list) and len(budget) == 2
    return pair and isinstance(budget[1], numbers.Real) and math.isfinite(budget[1])
