"""Models and simulated decisions."""

import functools

import numpy as np

import mdpkit as mk

TRUTH = np.array([6.0, 20.0])
BUS = mk.tabulate(mk.gallery.bus(bins=30, discount=0.99))
FEATURES = mk.gallery.bus_features


@functools.cache
def chances():
    """Of replacing, by mileage."""
    solution = mk.solve(mk.gallery.bus(*TRUTH, bins=30, discount=0.99), temperature=1)
    return np.array([solution.action(mileage)[1] for mileage in range(30)])


def panel(seed=0, buses=60, months=60):
    rng, mileage, rows = np.random.default_rng(seed), np.zeros(buses, int), []
    for _ in range(months):
        action = (rng.random(buses) < chances()[mileage]).astype(int)
        rows.append([np.arange(buses), mileage, action])
        moves = rng.choice(3, buses, p=mk.gallery.bus().params.moves)
        mileage = np.minimum(mileage * (1 - action) + moves, 29)
    return dict(zip(("bus", "mileage", "action"), np.hstack(rows), strict=True))


def expected_counts(mdp, features, theta, temperature=1.0):
    """Data whose shares are exactly the model's, so that the estimates must be θ."""
    payoffs = {"rewards" if mdp.sense == "max" else "costs": mdp.payoffs + features @ theta}
    solution = mk.solve(mdp.replace(**payoffs, by="pair"), temperature=temperature)
    frame = solution.to_frame().drop_nulls("probability")
    return frame.with_columns(n=1000 * frame["probability"])
