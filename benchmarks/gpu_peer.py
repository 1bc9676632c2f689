"""mdpkit beside mdpax's value iteration on one GPU, to an error of 1e-6. Needs `pip install mdpax`.

python -m benchmarks.gpu_peer

Both times leave out compilation. mdpax's also leaves out listing the states, and is for its best size of batch.
"""

import os
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the card

import jax
import jax.numpy as jnp
import numpy as np
from mdpax.core.problem import Problem
from mdpax.problems import DeMoorSingleProductPerishable
from mdpax.solvers import ValueIteration
from mdpax.utils.spaces import create_range_space

import mdpkit as mk
from benchmarks.gpu import timed_solve

jax.config.update("jax_enable_x64", True)

BATCHES = 2**15, 2**18, 2**21


class Network(Problem):
    """The gallery's. Its events are two arrivals, a service by each server, and nothing."""

    name = "network"

    def __init__(self, buffer):
        self.params = mk.gallery.network(buffer).params
        super().__init__()

    def _construct_state_space(self):
        states, self._index = create_range_space(np.zeros(4, np.int32), np.full(4, self.params.buffer))
        return states

    def _construct_action_space(self):
        return jnp.array([[0, 1], [0, 2], [3, 1], [3, 2]])

    def _construct_random_event_space(self):
        return jnp.arange(5).reshape(-1, 1)

    def state_to_index(self, state):
        return self._index(state)

    def random_event_probability(self, state, action, random_event):
        arrival, (first, second) = self.params.arrival, jnp.array(self.params.service)[action]
        return jnp.array([arrival, arrival, first, second, 1 - 2 * arrival - first - second])[random_event[0]]

    def transition(self, state, action, random_event):
        arrivals = jnp.array([[1, 0, 0, 0], [0, 0, 1, 0]])
        services = jnp.array([[-1, 1, 0, 0], [0, -1, 0, 0], [0, 0, -1, 1], [0, 0, 0, -1]])[action]
        has_work = state[action] > 0
        moves = jnp.vstack([arrivals, services * has_work[:, None], jnp.zeros((1, 4), int)])
        idles = jnp.any(~has_work & (state[3 - action] > 0))  # which the gallery's model forbids
        following = jnp.minimum(state + moves[random_event[0]], self.params.buffer).astype(jnp.int32)
        return following, -state.sum() - 1e6 * idles


def perishable(life, most_ordered):
    return DeMoorSingleProductPerishable(max_useful_life=life, max_order_quantity=most_ordered, issue_policy="fifo")


def seconds_of(solver, iterations):
    began = time.perf_counter()
    solver.solve(iterations).policy.block_until_ready()
    return time.perf_counter() - began


def compare(name, model, problem):
    timed_solve(model)
    ours, solution = timed_solve(model)
    solvers = []
    for batch in BATCHES:
        solver = ValueIteration(problem, gamma=model.discount, epsilon=2e-6, max_batch_size=batch, verbose=0)
        seconds_of(solver, 1)
        solvers.append((seconds_of(solver, 2), batch, solver))
    _, batch, solver = min(solvers)
    solver.values, solver.iteration = jnp.zeros_like(solver.values), 0
    theirs = seconds_of(solver, 100_000)
    difference = np.ptp(np.asarray(solver.values) + solution.value)  # it maximises, and leaves a constant out
    print(
        f"{name}: mdpkit {ours:.2f} s, mdpax {theirs:.2f} s ({solver.iteration} iterations, batches of {batch}), "
        f"{theirs / ours:.1f} times; the values agree to {difference:.1e}",
        flush=True,
    )


if __name__ == "__main__":
    compare("perishable(6)", mk.gallery.perishable(6), perishable(6, 10))
    compare("network(56)", mk.gallery.network(56), Network(56))
    compare("perishable(6, 15)", mk.gallery.perishable(6, 15), perishable(6, 15))
