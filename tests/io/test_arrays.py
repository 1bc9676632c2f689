"""Arrays as MATLAB and R hold them."""

import numpy as np
import pytest
from quantecon.markov import DiscreteDP
from scipy import io, sparse

import mdpkit as mk


def random_model(n_actions):
    """P[state, next, action], rewards by transition in the same order, their means, and the optimal values."""
    rng = np.random.default_rng(n_actions)
    P, R = rng.dirichlet(np.ones(3), (3, n_actions)), rng.normal(size=(3, n_actions, 3))
    means = (P * R).sum(axis=2)
    return P.swapaxes(1, 2), R.swapaxes(1, 2), means, pytest.approx(DiscreteDP(means, P, 0.9).solve().v, abs=1e-5)


def cells(array, kind):
    return np.fromiter((kind(array[:, :, a]) for a in range(array.shape[2])), object)


@pytest.mark.parametrize("n_actions", [1, 2, 3])
def test_mat_files(tmp_path, n_actions):
    P, R, means, expected = random_model(n_actions)
    for variables in (
        {"P": P.squeeze(), "R": means},
        {"P": P.squeeze(), "R": R.squeeze()},
        {"P": cells(P, sparse.csc_array), "R": sparse.csc_array(means)},
        {"P": cells(P, np.array), "R": cells(R, sparse.csc_array)},
    ):
        io.savemat(path := tmp_path / "m.mat", variables | {"discount": 0.9})
        assert mk.solve(mk.load(path)).value == expected
        assert mk.check(path).n_pairs == 3 * n_actions


def test_states_in_a_mat_file_are_never_off_by_one(tmp_path):
    P, _, means, _ = random_model(2)
    names = np.array(["a", "b", "c"], object)
    io.savemat(path := tmp_path / "m.mat", {"P": P, "R": means, "states": names, "start": "b"})
    assert mk.load(path, discount=0.9).start.tolist() == [0, 1, 0]
    io.savemat(path, {"P": P, "R": means, "start": 1})
    with pytest.raises(mk.ModelError, match="MATLAB counts from 1"):
        mk.load(path, discount=0.9)
    assert mk.load(path, discount=0.9, start=0).start.tolist() == [1, 0, 0]
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(mk.ModelError, match="damaged"):
        mk.load(path, discount=0.9)


@pytest.mark.parametrize(("n_actions", "layout"), [(2, None), (3, "ssa")])
def test_the_same_arrays_in_numpy_s_files(tmp_path, n_actions, layout):
    P, _, means, expected = random_model(n_actions)
    np.savez(tmp_path / "m.npz", P=P, R=means, states=["a", "b", "c"])
    np.save(tmp_path / "P.npy", P)
    np.save(tmp_path / "R.npy", means)
    for path, options in (("m.npz", {}), ("P.npy", {"rewards": tmp_path / "R.npy"})):
        assert mk.solve(mk.load(tmp_path / path, discount=0.9, layout=layout, **options)).value == expected
        assert mk.check(tmp_path / path, layout=layout, **options).ok


def test_pickled_objects_are_never_read(tmp_path):
    np.save(path := tmp_path / "P.npy", cells(random_model(2)[0], np.array))
    with pytest.raises(mk.ModelError, match=r"np\.stack"):
        mk.load(path, rewards=path, discount=0.9)
