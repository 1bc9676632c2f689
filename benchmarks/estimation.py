"""`mk.estimate` on 90 states against dense NumPy Newton steps under the same optimiser, and on 100,000 states.

mdpkit's time is that of the whole call: tabulating the model, reading the frame, and the standard errors. The peer is
given its arrays, and computes only the estimates. It starts from 0; the last column makes mdpkit do so too.
"""

import time
from functools import partial

import numpy as np
from scipy import optimize

import mdpkit as mk
from benchmarks.timing import best_time, run_parts


def dense_estimate(P: np.ndarray, F: np.ndarray, state, action, discount: float, optimizer: str) -> np.ndarray:
    """Warm starts, and the gradient by one transposed solve. P is by (state, action, next), and F holds costs."""
    n, counts = len(P), np.zeros(F.shape[:2])
    np.add.at(counts, (state, action), 1)
    totals, v, identity = counts.sum(axis=1, keepdims=True), np.zeros(n), np.eye(n)
    rows = discount * P.reshape(-1, n)

    def loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        reward = -F @ theta
        while True:
            q = reward + (rows @ v).reshape(reward.shape)
            value = np.logaddexp.reduce(q, axis=1)
            policy = np.exp(q - value[:, None])
            matrix = identity - discount * np.einsum("sa,sat->st", policy, P)
            if np.abs(value - v).max() < 1e-10:
                break
            v[:] += np.linalg.solve(matrix, value - v)
        surprise = counts - totals * policy
        adjoint = np.linalg.solve(matrix.T, surprise.ravel() @ rows)
        return -(counts * (q - value[:, None])).sum(), np.einsum("sa,sak->k", surprise + adjoint[:, None] * policy, F)

    return optimize.minimize(loss, np.zeros(F.shape[2]), jac=True, method=optimizer).x


def small() -> None:
    truth = mk.gallery.bus(replacement=10.075, maintenance=2.293)
    runs = mk.simulate(truth, mk.solve(truth, temperature=1), steps=116, runs=37, seed=0, trajectories=True)
    data, model = runs.trajectories, mk.gallery.bus()
    P = mk.tabulate(model).P.toarray().reshape(90, 2, 90)
    F = np.array([[list(mk.gallery.bus_features(s, a).values()) for a in range(2)] for s in range(90)])
    print("| Optimiser | Dense NumPy, ms | mdpkit, ms | Ratio | From a stored model, ms | Ratio | And from 0, ms |")
    for optimizer in ("L-BFGS-B", "BFGS"):
        peer = partial(dense_estimate, P, F, data["mileage"], data["action"], model.discount, optimizer)
        own = partial(mk.estimate, model, data, mk.gallery.bus_features, optimizer=optimizer)
        stored = partial(mk.estimate, mk.tabulate(model), data, F, optimizer=optimizer)
        np.testing.assert_allclose(own().coefficients, peer(), rtol=1e-3)
        runs = peer, own, stored, partial(stored, initial=[0, 0])
        theirs, whole, bare, cold = (1000 * best_time(run, 20) for run in runs)
        ours = " | ".join(f"{ms:.1f} | {theirs / ms:.1f}x" for ms in (whole, bare))
        print(f"| {optimizer} | {theirs:.1f} | {ours} | {cold:.1f} |")


def race(name: str, model: mk.MDP, features: np.ndarray, theta: np.ndarray, rng: np.random.Generator) -> None:
    """On a million decisions, in states drawn alike."""
    truth = model.replace(**{"costs" if model.sense == "min" else "rewards": model.payoffs + features @ theta})
    solution = mk.solve(truth, temperature=1)
    chance = np.exp(-np.abs(solution.q() - solution.value[model.state_codes()]))
    pairs = rng.choice(model.n_pairs, 1_000_000, p=chance / chance.sum())
    data = model.state_labels.columns(model.state_codes()[pairs])
    data |= model.action_labels.columns(model.action_code[pairs])
    began = time.perf_counter()
    fit = mk.estimate(model, data, features)
    assert fit.solution.converged
    seconds = time.perf_counter() - began
    off = np.abs((fit.coefficients - theta) / fit.standard_errors).max()
    print(f"| {name} | {model.n_states:,} | {model.discount} | {seconds:.1f} | {off:.1f} |", flush=True)


def large() -> None:
    rng = np.random.default_rng(0)
    print("| Model | States | Discount | Seconds | Largest error, in standard errors |")
    for bins in (100, 100_000):  # the first compiles
        bus = mk.tabulate(mk.gallery.bus(bins=bins))
        wear, keeps = bus.pair_states / bins, bus.pair_actions == 0
        features = np.column_stack([~keeps, *(keeps * np.cos(np.pi * j * wear) for j in range(1, 10))])
        race("bus", bus, features, np.r_[2, rng.normal(size=9) / 4], rng)
    for name, model in (("random", mk.gallery.random(100_000)), ("network", mk.tabulate(mk.gallery.network(17)))):
        race(name, model, rng.normal(size=(model.n_pairs, 10)), rng.normal(size=10) / 2, rng)


if __name__ == "__main__":
    run_parts(__doc__, small, large)
