"""MDPs with budgets on further discounted costs."""

import dataclasses
import math
import numbers
from collections.abc import Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mdpkit.errors import ModelError
from mdpkit.exact.evaluate import evaluate
from mdpkit.exact.solve import solve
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
from mdpkit.results.solution import Evaluation
from mdpkit.runtime.jit import Floats, frozen

if TYPE_CHECKING:
    import polars as pl

_EXCESS = 1e-6  # of a budget, beyond which a result is refused; the promise to keep within budgets rests on it
_NEGLIGIBLE = 1e-12  # of the whole occupancy, below which a state counts as never visited
_TOO_FINE = (
    "A budget is too small beside its costs for the simplex method to resolve. Raise the limit, "
    "or forbid the costly actions outright."
)


@dataclasses.dataclass(eq=False, repr=False)
class ConstrainedSolution(ListedResult):
    """A randomised policy that is best from the model's start among those within the budgets.

    Attributes:
        probabilities: Of taking each pair's action in its state.
        occupancy: The expected discounted number of visits to each pair.
        evaluation: Of the policy, exactly. For a model of `from_log`, its `estimate` and `interval` allow for sampling;
            all other figures hold only in the counted model.
        used: The policy's exact use of each budget.
        shadow_prices: How much `start_value` improves for a unit more of each budget.
        loss_bound: No policy within the budgets does better from the start by more than this.
    """

    _public: ClassVar[tuple[str, ...]] = (
        "evaluation",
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

    def to_frame(self) -> "pl.DataFrame":
        """A row for each action that the policy may take, with its probability and its discounted visits."""
        columns = self.policy_columns(np.flatnonzero(self.table.acting), {})
        return frame_of(columns | {"occupancy": self.occupancy[self.probabilities > 0]})

    def __repr__(self) -> str:
        if worth := self.evaluation.sampling_summary():
            return f"<ConstrainedSolution: within the budgets as the log counts them; the policy is {worth}>"
        return f"<ConstrainedSolution: start value {self.start_value:.6g}, within {self.loss_bound:.2g} of the best>"


def solve_constrained(model: Model | MDP, budgets: Mapping[Hashable, tuple[Payoffs, float]]) -> ConstrainedSolution:
    """The best policy from the model's start that keeps within some budgets. It may have to randomise.

    Args:
        model: A discounted model with a start, which fits in memory.
        budgets: {name: (costs, limit)}. Each limits the expected discounted sum of its costs, which are a function of
            (state, action), or in any other form that `MDP.replace` takes.

    Example:
        >>> mdp = mk.load("examples/machine.csv", discount=0.95, start="New")
        >>> limited = mk.solve_constrained(mdp, {"services": (lambda state, action: action == "service", 2.0)})
        >>> round(limited.used["services"], 6)
        2.0
    """
    mdp = at_face_value(stored(check_model(model)))
    if mdp.start is None:
        raise ModelError("The best policy within budgets depends on the start. Give the model one with start=.")
    if not (isinstance(budgets, Mapping) and all(map(_is_budget, budgets.values()))):
        raise ModelError("Give budgets as {name: (costs, limit)}, with a finite number for each limit.")
    plain = dataclasses.replace(mdp, terminal_reward=frozen(np.zeros(mdp.n_states)))
    accounts = {name: plain.replace(costs=costs) for name, (costs, _) in budgets.items()}
    costs = np.array([account.payoffs for account in accounts.values()]).reshape(len(budgets), mdp.n_pairs)
    limits = np.array([limit for _, limit in budgets.values()], float)

    lp = OccupancyProgram(mdp, mdp.start, costs, limits)
    if (status := lp.program.run()) != "optimal":
        least = {name: solve(account).start_value for name, account in accounts.items()}
        if status != "infeasible" and (list(least.values()) <= limits).all():
            raise ModelError(_TOO_FINE)
        needs = ", ".join(f"{name!r} {use:.6g}" for name, use in least.items())
        raise ModelError(f"No policy keeps within the budgets. Each by itself needs at least: {needs}. Raise a limit.")
    occupancy, _, prices = lp.solution()

    # Priced into the payoffs, the budgets give an ordinary MDP. It bounds the best value, and acts where x is 0.
    reward = frozen(mdp.reward - prices @ costs)
    priced = solve(dataclasses.replace(mdp, reward=reward, largest_reward=float(np.abs(reward).max(initial=0))))
    probabilities = np.zeros(mdp.n_pairs)
    probabilities[policy_rows(mdp, priced).successor] = 1
    state = mdp.state_codes()
    visits = np.bincount(state, occupancy, mdp.n_states)[state]
    np.divide(occupancy, visits, out=probabilities, where=visits > _NEGLIGIBLE * occupancy.sum())

    policy = TablePolicy(mdp.state_labels, mdp.first_pair, mdp.action_labels, mdp.action_code, probabilities)
    evaluation = evaluate(mdp, policy)
    if is_logged(mdp):
        choose = partial(solve_constrained, budgets=budgets)
        evaluation.find_sampling = partial(sampling_figures, mdp, evaluate, evaluation, choose)
    used = {name: evaluate(account, policy).start_value for name, account in accounts.items()}
    for use, limit, own in zip(used.values(), limits, costs, strict=True):
        scale = abs(limit) or _EXCESS * cost_unit(own, 0, mdp.discount) / (1 - mdp.discount)
        if use > limit + _EXCESS * scale:
            raise ModelError(_TOO_FINE)
    best = signed(priced.start_value, mdp.sense) + priced.error_bound + prices @ limits
    loss = max(best - signed(evaluation.start_value, mdp.sense) + evaluation.error_bound, 0.0)
    shadow_prices = dict(zip(budgets, prices.tolist(), strict=True))
    return ConstrainedSolution(probabilities, occupancy, evaluation, used, shadow_prices, float(loss), policy)


def _is_budget(budget: Any) -> bool:
    pair = isinstance(budget, tuple | list) and len(budget) == 2
    return pair and isinstance(budget[1], numbers.Real) and math.isfinite(budget[1])
