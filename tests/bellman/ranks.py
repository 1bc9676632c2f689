"""The checks that `test_mpi` runs on every rank of a real job. Each compares with the same call in one process."""

import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal

import mdpkit as mk
from benchmarks.models import SUITE, renumbered, stored
from mdpkit.bellman.storage.distributed.parts import part_of
from mdpkit.bellman.storage.stored.operator import StoredOperator
from mdpkit.runtime import threads
from mdpkit.runtime.team import team_of
from tests.contracts.checks import CHECKS, TEMPERATURES

COMM, FOLDER = MPI.COMM_WORLD, Path(sys.argv[2])
SIZES = {"random": 300, "queue": 500, "maze": 25, "network": 5, "savings": 30, "forest": 700}


def agrees(model, *arguments, reference=None, **settings):
    aim = {name: settings[name] for name in ("criterion", "horizon") if name in settings}
    alone, shared = mk.solve(reference or model, **aim), mk.solve(model, *arguments, comm=COMM, **settings)
    assert shared.converged
    assert shared.error_bound <= 1e-6
    assert ((shared.lower <= alone.upper) & (alone.lower <= shared.upper)).all()
    assert_array_equal(shared.mdp.states, alone.mdp.states)
    assert (shared.mdp.n_pairs, shared.mdp.n_transitions) == (alone.mdp.n_pairs, alone.mdp.n_transitions)
    attained = mk.evaluate(alone.mdp, shared)
    assert np.abs(attained.value - alone.value).max() <= shared.loss_bound + alone.error_bound + attained.error_bound
    return shared


def solving():
    for name, size in SIZES.items():
        assert agrees(stored(SUITE[name](size))).iterations <= 30, name
        agrees(stored(renumbered(SUITE[name](size))))
    for method in ("value", "policy", "modified", "enhanced", "async"):
        agrees(stored(SUITE["network"](3), terminal={3: -20.0, 255: 0}), method)
    agrees(stored(SUITE["random"](100)), "enhanced", exploration=0.3, sweeps=5)
    agrees(stored(SUITE["random"](4000)), threads=2)
    with mock.patch.object(threads, "SMALLEST_BLOCK", 50):  # so that each rank cuts its states into tiles
        assert agrees(stored(SUITE["network"](5)), threads=4).iterations <= 30
    agrees(stored(SUITE["queue"](200)), criterion="average")
    agrees(stored(SUITE["queue"](200)), horizon=40)
    assert agrees(mdp := stored(SUITE["maze"](9)), initial=mk.solve(mdp), tol=1e-6).iterations == 1

    forest = mk.tabulate(mk.gallery.forest(3000, discount=0.9999))
    for temperature in (0.01, 1):
        logit = mk.solve(forest, temperature=temperature, comm=COMM)
        assert logit.iterations <= 15
        assert_allclose(logit.value, mk.solve(forest, temperature=temperature).value, rtol=0, atol=2e-6)

    one_state = mk.from_pairs([0], [0], [[1]], rewards=[1], discount=0.99)
    for method in ("auto", "async"):
        assert agrees(one_state, method).value == pytest.approx([100])
    with warnings.catch_warnings(action="ignore"):
        stopped = mk.solve(mdp := stored(SUITE["maze"](25)), "value", time_limit=0.01 * COMM.rank, comm=COMM)
    assert not stopped.converged
    assert (stopped.lower <= mk.solve(mdp).value + 1e-6).all()


def contract():
    for check in CHECKS:
        for temperature in TEMPERATURES:
            check({"comm": COMM}, temperature)
            check({"comm": COMM, "store": True}, temperature)


def building():
    named = mk.Model(
        lambda s: ["a", "b"] * (s != "end"),
        lambda s, a: [(1, "end" if a == "a" else s + "!" * (len(s) < 5), 1.0)],
        start="x",
        discount=0.5,
    )
    for model in (mk.gallery.network(buffer=3), mk.gallery.automobile(), named):
        agrees(model)
    stepped = mk.gallery.savings(20)
    agrees(stepped, reference=mk.tabulate(stepped) if COMM.size > 1 else None)  # several ranks multiply its steps out
    tiny = mk.Model(lambda s: [7], lambda s, a: [(1, 1, 1.0)], grid=2, terminal={1: 4}, start=0, discount=0.5)
    assert agrees(tiny).start_value == pytest.approx(3)

    mdp, path = mk.tabulate(mk.gallery.savings(60)), FOLDER / "model.npz"
    if COMM.rank == 0:
        mk.save(mdp, path)
        mk.save(mk.tabulate(tiny), FOLDER / "tiny.npz")
    COMM.Barrier()
    agrees(mk.load(FOLDER / "tiny.npz", comm=COMM), reference=tiny)
    agrees(part := mk.load(path, discount=0.9, comm=COMM), reference=mdp.replace(discount=0.9))
    with team_of(COMM) as team:
        for own in (part, part_of(mk.gallery.savings(60), team, None, None)) if COMM.size > 1 else ():
            assert own.local.n_transitions <= 1.1 * mdp.n_transitions / COMM.size
        assert COMM.size == 1 or len(part_of(mk.gallery.queue(500), team, None, None).ghosts) <= 2


def sampling():
    for model in (mk.gallery.queue(40), mk.tabulate(mk.gallery.queue(40))):
        for runs in (2, 11):
            alone, shared = (
                mk.simulate(model, mk.solve(model), 20, runs, 5, trajectories=True, comm=c) for c in (None, COMM)
            )
            assert_array_equal(alone.returns, shared.returns)
            assert alone.to_frame().equals(shared.to_frame())
        states = dict.fromkeys(range(39, 0, -2), 1.0)
        alone, shared = (mk.lralp(model, mk.features.polynomial(2), states, comm=comm) for comm in (None, COMM))
        assert_allclose(alone.coefficients, shared.coefficients)
        assert_allclose(alone.duals, shared.duals)
        settings = {"rounds": 3, "samples": 30, "seed": 1, "slack": [0, 0.01], "runs": 5, "steps": 20}
        alone, shared = (mk.resample(model, mk.features.polynomial(2), **settings, comm=comm) for comm in (None, COMM))
        assert_allclose([entry.score for entry in alone.rounds], [entry.score for entry in shared.rounds])
    assert len(set(COMM.allgather(mk.simulate(model, mk.solve(model), 5, 4, comm=COMM).mean))) == 1


def failing():
    broken = mk.Model(lambda s: [0], lambda s, a: [(1 if s < 29 else 0.5, s, 0.0)], grid=30, discount=0.5)
    with pytest.raises(mk.ModelError, match=r"State 29.*sum to 0\.5"):
        mk.solve(broken, comm=COMM)
    with pytest.raises(mk.ToleranceError):
        mk.solve(stored(SUITE["queue"](50)), tol=1e-30, comm=COMM)
    path = FOLDER / "damaged.npz"
    if COMM.rank == 0:
        mk.save(stored(SUITE["random"](100)), path)
        whole = bytearray(path.read_bytes())
        whole[-5000] ^= 1
        path.write_bytes(whole)
    COMM.Barrier()
    with pytest.raises(mk.ModelError, match="damaged"):
        mk.load(path, comm=COMM)


def crashing():
    if COMM.rank == 1:
        StoredOperator.backup = lambda *_: np.empty(2**60, np.uint8)
    mk.solve(stored(SUITE["queue"](50)), comm=COMM)


if __name__ == "__main__":
    warnings.simplefilter("error")
    for check in sys.argv[1].split(","):
        globals()[check]()
    COMM.Barrier()
    print("passed", flush=True)
