"""How often the interval from a small log covers its policy's true value, and what that policy loses."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import mdpkit as mk


class Process(NamedTuple):
    P: np.ndarray
    """By state, action and next state."""
    costs: np.ndarray
    """The same."""
    noise: float = 0.0
    discount: float = 0.95

    def model(self) -> mk.MDP:
        S, A, _ = self.P.shape
        state, action = np.divmod(np.arange(S * A), A)
        costs = (self.P * self.costs).sum(axis=2).ravel()
        return mk.from_pairs(state, action, self.P.reshape(-1, S), costs=costs, discount=self.discount, start=0)

    def log(self, rows: Any, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """`rows` of each pair."""
        S, A, _ = self.P.shape
        state, action = np.divmod(np.arange(S * A).repeat(rows), A)
        following = (rng.random((len(state), 1)) > self.P[state, action].cumsum(axis=1)).sum(axis=1).clip(max=S - 1)
        cost = self.costs[state, action, following] + self.noise * rng.normal(size=len(state))
        return {"state": state, "action": action, "next_state": following, "cost": cost}


def machine(*, pay_on_failing: bool = False) -> Process:
    """Five levels of wear and a failure, which is rare and dear. The actions are to run and to overhaul."""
    P, costs = np.zeros((6, 2, 6)), np.zeros((6, 2, 6))
    for wear, failure in enumerate([0.01, 0.03, 0.06, 0.1, 0.2]):
        P[wear, 0, [wear, 5]] = 0.7 - failure, failure
        P[wear, 0, min(wear + 1, 4)] += 0.3
    P[5, :, 0] = P[:, 1, 0] = 1
    costs[:, 1] = 12
    if pay_on_failing:
        costs[:5, 0, 5] = 100
    else:
        costs[5] = 100
    return Process(P, costs)


def shortcuts() -> Process:
    """A round of seven stages. Each can be taken slowly and safely, or cheaply at a small risk of a dear crash."""
    P, costs = np.zeros((8, 2, 8)), np.zeros((8, 2, 8))
    for stage, risk in enumerate([0.04, 0.12, 0.07, 0.02, 0.1, 0.14, 0.06]):
        for action, crash in enumerate([0.002, risk]):
            P[stage, action, [stage, (stage + 1) % 7, 7]] = 0.3 * (1 - crash), 0.7 * (1 - crash), crash
    P[7, :, 0] = 1
    costs[:, 0], costs[:, 1], costs[7] = 6, 1, 150
    return Process(P, costs)


def random_process(states: int, actions: int, spread: float, noise: float) -> Process:
    rng = np.random.default_rng(0)
    costs = spread * rng.normal(size=(states, actions, 1)) + np.zeros(states)
    return Process(rng.dirichlet(np.full(states, 0.3), (states, actions)), costs, noise, 0.9)


CASES: dict[str, tuple[Process, Callable[[np.random.Generator], Any]]] = {
    "machine, 8 rows a pair": (machine(), lambda rng: 8),
    "machine that pays on failing, 8 rows": (machine(pay_on_failing=True), lambda rng: 8),
    "machine, 1 to 30 rows": (machine(), lambda rng: rng.integers(1, 31, 12)),
    "machine, 100 rows": (machine(), lambda rng: 100),
    "shortcuts, 8 rows": (shortcuts(), lambda rng: 8),
    "random with noisy costs, 1 to 10 rows": (random_process(10, 4, 1, 2), lambda rng: rng.integers(1, 11, 40)),
    "all actions equally good, 5 rows": (random_process(20, 5, 0, 1), lambda rng: 5),
}


def study(process: Process, rows: Callable[[np.random.Generator], Any], logs: int) -> dict[str, float]:
    truth, rng = process.model(), np.random.default_rng(1)
    best, found = mk.solve(truth).start_value, []
    for _ in range(logs):
        log = process.log(rows(rng), rng)
        solution, plain = (
            mk.solve(mk.from_log(log, discount=process.discount, start=0, cautious=own)) for own in (True, False)
        )
        worth, plain_worth = (mk.evaluate(truth, own).start_value for own in (solution, plain))
        low, high = solution.interval
        errors = solution.estimate - worth, plain.start_value - plain_worth
        found.append([low <= worth <= high, high - low, *errors, worth - best, plain_worth - best])
    names = "covered", "width", "bias", "plain bias", "loss", "plain loss"
    return dict(zip(names, np.mean(found, axis=0).tolist(), strict=True))


if __name__ == "__main__":
    import sys

    warnings.simplefilter("error")
    for name, case in CASES.items():
        figures = study(*case, int(sys.argv[1]) if sys.argv[1:] else 200)
        print(f"{name}: {', '.join(f'{key} {value:.3g}' for key, value in figures.items())}", flush=True)
