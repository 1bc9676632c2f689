"""MDPs with budgets on further discounted costs."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mdpkit.compiler.tabulate import stored_with
from mdpkit.errors import ModelError
from mdpkit.exact.evaluate import evaluate
from mdpkit.exact.solve import solve
from mdpkit.methods.lp import OccupancyProgram, cost_unit
from mdpkit.model.functions import Model
from mdpkit.model.labels import frame_of, joined_columns
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.results.solution import Evaluation
from mdpkit.runtime.jit import Floats, frozen

if TYPE_CHECKING:
    import polars as pl

_EXCESS = 1e-6  # of a budget, beyond which a result is refused
_TOO_FINE = (
    "A budget is too small beside its costs for the simplex method to resolve. Raise the limit, "
    "or forbid the costly actions outright."
)
_NEGLIGIBLE = 1e-12  # of a state's occupancy, relative to the whole


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ConstrainedSolution:
    """A randomised policy that is best from the model's start among those within the budgets."""

    mdp: MDP
    probabilities: Floats
    """Of taking each pair's action in its state."""
    occupancy: Floats
    """The expected discounted number of visits to each pair."""
    evaluation: Evaluation
    """Of the policy, exactly."""
    used: dict[Any, float]
    """The policy's exact use of each budget."""
    shadow_prices: dict[Any, float]
    """How much `start_value` improves for a unit more of each budget."""
    loss_bound: float
    """No policy within the budgets does better from the start by more than this."""

    @property
    def start_value(self) -> float:
        return self.evaluation.start_value

    def action(self, state: Any) -> dict[Any, float] | None:
        """{action: probability}, or None in a terminal state."""
        return _mix(self.mdp, self.probabilities, state)

    def to_frame(self) -> "pl.DataFrame":
        """A row for each action that the policy may take, with its probability and its discounted visits."""
        mdp, pairs = self.mdp, np.flatnonzero(self.probabilities)
        labels = mdp.state_labels.columns(mdp.state_codes()[pairs]), mdp.action_labels.columns(mdp.action_code[pairs])
        figures = {"probability": self.probabilities[pairs], "occupancy": self.occupancy[pairs]}
        return frame_of(joined_columns(*labels, figures))

    def __repr__(self) -> str:
        return f"<ConstrainedSolution: start value {self.start_value:.6g}, within {self.loss_bound:.2g} of the best>"


def solve_constrained(model: Model | MDP, budgets: Mapping[Any, tuple[Any, float]]) -> ConstrainedSolution:
    """The best policy from the model's start, keeping each {name: (costs, limit)} within its limit.

    A budget limits the expected discounted sum of its costs. Those are a function of (state, action), or an array in
    any form that `MDP.replace` takes.
    """
    mdp = stored_with(model, None)[0]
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
    state = mdp.state_codes()
    visits = np.bincount(state, occupancy, mdp.n_states)[state]
    seen = visits > _NEGLIGIBLE * occupancy.sum()
    is_priced_action = mdp.action_code == np.repeat(priced.chosen[1], np.diff(mdp.first_pair)[~mdp.terminal])
    probabilities = np.where(seen, occupancy / np.where(seen, visits, 1), is_priced_action)

    policy = [_mix(mdp, probabilities, label) for label in mdp.state_labels.listed(np.arange(mdp.n_states))]
    evaluation = evaluate(mdp, policy)
    used = {name: evaluate(account, policy).start_value for name, account in accounts.items()}
    for use, limit, own in zip(used.values(), limits, costs, strict=True):
        if use > limit + _EXCESS * (abs(limit) or _EXCESS * cost_unit(own, 0, mdp.discount) / (1 - mdp.discount)):
            raise ModelError(_TOO_FINE)
    best = signed(priced.start_value, mdp.sense) + priced.error_bound + prices @ limits
    loss = max(best - signed(evaluation.start_value, mdp.sense) + evaluation.error_bound, 0.0)
    shadow_prices = dict(zip(budgets, prices.tolist(), strict=True))
    return ConstrainedSolution(mdp, probabilities, occupancy, evaluation, used, shadow_prices, float(loss))


def _is_budget(budget: Any) -> bool:
    pair = isinstance(budget, tuple | list) and len(budget) == 2
    return pair and isinstance(budget[1], numbers.Real) and math.isfinite(budget[1])


def _mix(mdp: MDP, probabilities: Floats, state: Any) -> dict[Any, float] | None:
    position = mdp.state_labels.position(state)
    pairs = range(*mdp.first_pair[position : position + 2])
    return {mdp.action_labels[mdp.action_code[k]]: float(probabilities[k]) for k in pairs if probabilities[k]} or None
