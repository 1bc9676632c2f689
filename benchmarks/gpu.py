"""The GPU operator: against the CPU, on a billion transitions, and against value iteration in JAX.

Needs CuPy, JAX with CUDA, 20 GB of GPU memory and 40 GB of host memory. Answers are verified by SciPy on the host.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np
from scipy import sparse

import mdpkit as mk
from benchmarks.models import ARRIVAL, SERVED, SERVICE, SUITE, Arrays, network, residual_bound, stored
from benchmarks.timing import run_parts
from mdpkit.bellman.cuda.operator import CudaOperator


def timed(run: Callable[[], Any], repeats: int = 5) -> tuple[float, Any]:
    """The median time after a run that compiles, and the result."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        result = run()
        cp.cuda.runtime.deviceSynchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:] or times), result


def solved(mdp: mk.MDP, **settings: Any) -> mk.Solution:
    solution = mk.solve(mdp, **settings)
    assert len(solution.value) == mdp.n_states  # the clock runs until the values are on the host
    return solution


def suite() -> None:
    for name, build in SUITE.items():
        mdp = stored(model := build())
        (cpu_time, cpu), (gpu_time, gpu) = (timed(lambda d=d, m=mdp: solved(m, device=d), 3) for d in ("cpu", "cuda"))
        assert (np.maximum(cpu.lower, gpu.lower) <= np.minimum(cpu.upper, gpu.upper)).all()
        print(
            f"{name}: CPU {cpu_time:.3f} s, GPU {gpu_time:.3f} s; differ by {np.abs(cpu.value - gpu.value).max():.0e}, "
            f"bounds {cpu.error_bound:.0e} and {gpu.error_bound:.0e}, verified {residual_bound(model, gpu.value):.0e}"
        )


def billion(states: int = 10_000_000, actions: int = 5, successors: int = 20) -> None:
    rng, pairs = cp.random.default_rng(0), states * actions
    weight = rng.standard_exponential((pairs, successors))
    weight /= weight @ cp.ones((successors, 1))
    entries = weight.get().ravel(), rng.integers(0, states, pairs * successors, dtype=np.int32).get()
    del weight
    P = sparse.csr_matrix((*entries, np.arange(0, pairs * successors + 1, successors)), shape=(pairs, states))
    model = Arrays(*np.divmod(np.arange(pairs), actions), P, rng.standard_normal(pairs).get(), 0.9)
    mdp = stored(model)
    upload, _ = timed(lambda: CudaOperator(mdp), repeats=0)
    seconds, solution = timed(lambda: solved(mdp, tol=1e-3, device="cuda"))
    error = residual_bound(model, solution.value)
    print(f"{mdp}\nupload {upload:.2f} s, solve {seconds:.3f} s, verified error {error:.1e}")


def large_network(buffer: int = 56) -> None:
    mdp = stored(model := network(buffer))
    upload, operator = timed(lambda: CudaOperator(mdp), repeats=0)
    source, target = cp.random.random(2**28), cp.empty(2**28)
    copy_rate = 2 * source.nbytes / timed(lambda: target.data.copy_from_device(source.data, source.nbytes), 20)[0]
    v = cp.random.random(mdp.n_states)
    backup, _ = timed(lambda: operator.backup(v), 20)
    # Each array once: the model, v, Tv and the policy.
    moved = sum(array.nbytes for array in (mdp.first_pair, *mdp.rows, mdp.gain)) + (8 + 8 + 4) * mdp.n_states
    share = moved / backup / copy_rate
    print(f"{mdp}\ncopy {copy_rate / 1e9:.0f} GB/s; backup {backup * 1e3:.2f} ms, at {share:.0%} of that")
    seconds, solution = timed(lambda: solved(mdp, device="cuda"))
    print(f"upload {upload:.2f} s, solve {seconds:.3f} s, verified error {residual_bound(model, solution.value):.1e}")
    for tabulated in (False, True):
        peer, (value, steps) = timed(jax_value_iteration(buffer, model.discount, tabulated), repeats=1)
        print(
            f"JAX, successors {'stored' if tabulated else 'computed'}: {peer:.2f} s, {steps} iterations, "
            f"verified error {residual_bound(model, value):.1e}; {peer / seconds:.1f}x our time"
        )


def jax_value_iteration(buffer: int, discount: float, tabulated: bool) -> Callable[[], tuple[np.ndarray, int]]:
    """As mdpax does it, a transition function mapped over states, actions and events; but in one batch and one loop."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    shape, queues = (buffer + 1,) * 4, jnp.arange(4, dtype=np.int32)
    leaves = jnp.array([[-1, -1, a, b, -1] for a, b in SERVED], np.int32)
    joins = jnp.array([[0, 2, *(q + 1 if q % 2 == 0 else -1 for q in served), -1] for served in SERVED], np.int32)
    chance = np.array([[ARRIVAL, ARRIVAL, SERVICE[a], SERVICE[b]] for a, b in SERVED])
    chance = jnp.array(np.column_stack([chance, 1 - chance.sum(axis=1)]))

    def successor(jobs, leave, join):
        happens = (leave < 0) | (jobs[leave] > 0)
        after = jobs + happens * ((queues == join).astype(np.int32) - (queues == leave))
        return jnp.ravel_multi_index(tuple(after), shape, mode="clip").astype(np.int32)

    successors = jax.vmap(lambda jobs: jax.vmap(jax.vmap(successor, (None, 0, 0)), (None, 0, 0))(jobs, leaves, joins))
    states = jnp.asarray(np.indices(shape, np.int32).reshape(4, -1).T)
    table = jax.jit(successors)(states) if tabulated else None
    factor = discount / (1 - discount)

    @jax.jit
    def iterate(states, table):
        reward = -states.sum(axis=1).astype(float)

        def step(carry):
            v, *_, steps = carry
            new = reward + discount * (chance * v[table if tabulated else successors(states)]).sum(axis=2).max(axis=1)
            return new, (new - v).min(), (new - v).max(), steps + 1

        start = jnp.zeros(len(states)), -1.0, 1.0, 0
        v, low, high, steps = jax.lax.while_loop(lambda c: factor * (c[2] - c[1]) / 2 > 0.99e-6, step, start)
        return v + factor * (low + high) / 2, steps

    return lambda: tuple(jax.device_get(iterate(states, table)))


if __name__ == "__main__":
    print(cp.cuda.runtime.getDeviceProperties(0)["name"].decode())
    run_parts(__doc__, suite, billion, large_network)
