"""Any number of threads gives a right answer, the same bits each time, and not much more work."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse import csgraph, linalg

import mdpkit as mk
from benchmarks.models import SUITE, renumbered, residual_bound, stored
from benchmarks.threads import critical_path
from mdpkit.bellman.linear.krylov import bicgstab
from mdpkit.bellman.storage.stored import gauss_seidel, ilu, sharing
from mdpkit.bellman.storage.stored.distances import by_distance
from mdpkit.bellman.storage.stored.operator import StoredOperator
from mdpkit.bellman.storage.stored.partition import in_tiles
from mdpkit.model import rows
from mdpkit.runtime import threads


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(threads, "SMALLEST_BLOCK", 100)


@pytest.fixture
def steps(monkeypatch):
    made, apply = [], ilu.IncompleteLU.apply
    monkeypatch.setattr(ilu.IncompleteLU, "apply", lambda *arguments: made.append(1) or apply(*arguments))
    return made


@pytest.mark.parametrize("shuffle", [lambda model: model, renumbered], ids=["as given", "renumbered"])
@pytest.mark.parametrize(("name", "size"), [("maze", 150), ("network", 11)])
def test_sixteen_threads_need_little_more_work_than_one(name, size, shuffle, steps):
    model = shuffle(SUITE[name](size))
    alone, steps_alone = mk.solve(stored(model), tol=1e-7, threads=1), len(steps)
    shared, steps_shared = mk.solve(stored(model), tol=1e-7, threads=16), len(steps) - steps_alone
    assert residual_bound(model, shared.value) <= 1e-6
    assert shared.iterations <= 1.5 * alone.iterations
    assert steps_shared <= 3 * steps_alone  # these tiles are a tenth of the smallest that a solve would cut
    with critical_path() as path:  # where the blocks run one after another
        assert_array_equal(mk.solve(stored(model), tol=1e-7, threads=16).value, shared.value)
    assert {"ilu._factor", "ilu._forward", "gauss_seidel._sweep", "chain._follow"} <= set(path.longest)


@pytest.mark.parametrize("reach", [4, 30])
def test_a_narrow_band_is_not_cut_lengthwise(reach, steps):
    state, action = np.divmod(np.arange(3 * 6000), 3)
    successor = (state[:, None] + reach * (action[:, None] - np.arange(3)) // 2 + [0, 1, 0]).clip(0, 5999)
    P = sparse.csr_array((np.tile([0.3, 0.4, 0.3], len(state)), successor.ravel(), 3 * np.arange(len(state) + 1)))
    mdp = mk.from_pairs(state, action, P, costs=abs(state - 2000) / 1000 + action / 5, discount=0.999)
    mk.solve(mdp, tol=1e-6, threads=1)
    alone = len(steps)
    mk.solve(mdp, tol=1e-6, threads=4)
    assert len(steps) - alone <= 2 * alone


def test_tiles_need_no_copy_of_the_model(monkeypatch):
    mdp = stored(renumbered(SUITE["maze"](50)))
    expected = mk.solve(mdp, threads=6)
    monkeypatch.setattr(gauss_seidel, "fits", lambda size: False)
    assert_allclose(mk.solve(mdp, threads=6).value, expected.value, rtol=0, atol=2e-6)


@pytest.mark.parametrize("shuffle", [lambda model: model, renumbered], ids=["as given", "renumbered"])
def test_a_line_is_solved_exactly_on_any_number_of_threads(shuffle, steps):
    model = shuffle(SUITE["queue"](3000))
    assert residual_bound(model, mk.solve(stored(model), threads=9).value) <= 1e-6
    assert not steps


@pytest.mark.parametrize("count", [4, 7, 16])
def test_coupled_factors_solve_the_whole_system_and_their_transpose_is_one(count):
    model, rng = SUITE["network"](5), np.random.default_rng(0)
    operator, n = StoredOperator(stored(model), count), model.P.shape[1]
    chain, policy, (x, y) = operator.chain(), rng.integers(4, size=n, dtype=np.int32), rng.normal(size=(2, n))
    chain.follow(policy)
    factors = chain.precondition(x)
    assert factors._partition.parts == count
    expected = linalg.spsolve(sparse.csc_array(sparse.eye(n) - model.discount * model.P[4 * np.arange(n) + policy]), x)
    assert_allclose(bicgstab(chain.space, factors, x, 1e-12, 100, lambda: False)[0], expected, atol=1e-8)
    assert y @ factors.recover(factors.transform(x)) == pytest.approx(factors.solve_transposed(y) @ x)


@pytest.mark.parametrize("ghosts", [0, 40])
@pytest.mark.parametrize("parts", [1, 3, 4, 11])
def test_tiles_hold_every_state_once_and_keep_the_order(parts, ghosts):
    mdp = stored(SUITE["maze"](20))
    sequence = np.random.default_rng(0).permutation(400).astype(np.uint32)
    partition = in_tiles(mdp, sequence, parts, ghosts)
    assert_array_equal(partition.place[partition.order], np.arange(400))
    assert_array_equal(partition.order[:ghosts], np.arange(ghosts))
    for tile in np.split(partition.order[ghosts:], partition.cuts[1:-2] - ghosts):
        assert abs(len(tile) - (400 - ghosts) / parts) < 1
        assert (np.diff(np.argsort(sequence)[tile]) > 0).all()


def test_the_breadth_first_order_is_the_same_on_any_number_of_threads():
    model = renumbered(SUITE["pendulum"](25))
    roots = np.arange(625) == 77
    order = by_distance(stored(model), roots, 1).copy()
    graph = sparse.csr_array((model.P.data, model.P.indices, model.P.indptr[::9]), shape=(625, 625))
    distance = csgraph.shortest_path(graph.T, unweighted=True, indices=77)
    assert_array_equal(distance[order], np.sort(distance))
    for count in (2, 16):
        assert_array_equal(by_distance(stored(model), roots, count), order)


@pytest.mark.parametrize("count", [1, 2, 16])
def test_rows_that_repeat_far_apart_are_shared_among_threads(count):
    rng = np.random.default_rng(0)
    distinct = sparse.csr_array(rng.dirichlet(np.ones(500), 50) * (rng.random((50, 500)) < 0.3))
    state, action = np.divmod(np.arange(2000), 4)
    P = distinct[rng.integers(50, size=2000)]
    mdp = mk.from_pairs(state, action, P, rewards=rng.normal(size=2000), discount=0.9, normalize=True)
    assert 50 <= len(sharing.shared_backups(mdp, count)._originals) <= 55
    v = rng.normal(size=500)
    assert_allclose(StoredOperator(mdp, count).backup(v).value, mdp.q(v).reshape(500, 4).max(axis=1), atol=1e-12)


@pytest.mark.parametrize("entry", [0, 1, 299, 300, 1000, 1499])
@pytest.mark.parametrize("fault", ["none", "negative", "nan", "sum", "range", "order"])
def test_long_rows_are_surveyed_as_short_ones_are(fault, entry, monkeypatch):
    successor, probability = np.tile(np.arange(300, dtype=np.int32), 5), np.full(1500, 1 / 300)
    probability[entry] = {"negative": -1e-9, "nan": np.nan, "sum": 0.5}.get(fault, 1 / 300)
    successor[entry] = {"range": 300, "order": 150}.get(fault, successor[entry])
    given = rows.Rows.of(np.arange(0, 1501, 300, dtype=np.int32), successor, probability)
    long = rows.survey(given, 300, 0.01)
    monkeypatch.setattr(rows, "_LONG_ROW", 10**9)
    short = rows.survey(given, 300, 0.01)
    assert long.bad_row == short.bad_row == (-1 if fault in ("none", "order") else entry // 300)
    if long.bad_row < 0:
        assert long._replace(mass_error=0) == short._replace(mass_error=0)
        assert long.mass_error < 300 * 2**-53
