"""mdpkit's default against the best setting of QuantEcon and MDPSolver on each model.

Each contender builds its model and solves it, in a process of its own, with compilation already done. An answer counts
only if it is verified to be within 1e-6 of optimal.
"""

import argparse
import math
import multiprocessing
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import mdpkit as mk
from benchmarks.models import SUITE, Arrays, renumbered, residual_bound, stored

TOL = 1e-6
MOST_RUNS, ENOUGH_SECONDS = 7, 3.0

Contender = Callable[[Arrays, float], Callable[[], np.ndarray]]
"""Does whatever is not timed, and returns what is."""


def ours(model: Arrays, tol: float | None = None, **settings: object) -> Callable[[], np.ndarray]:
    def run() -> np.ndarray:
        mdp = stored(model)
        solution = mk.solve(mdp, tol=tol, **settings)
        assert len(solution.policy) == mdp.n_states
        return solution.bias if solution.criterion == "average" else solution.value

    return run


def quantecon(model: Arrays, tol: float, **settings: object) -> Callable[[], np.ndarray]:
    from quantecon.markov import DiscreteDP

    def run() -> np.ndarray:
        problem = DiscreteDP(model.reward, model.P, model.discount, model.state, model.action)
        return problem.solve(epsilon=tol, **{"max_iter": 10**9} | settings).v

    return run


def mdpsolver(model: Arrays, tol: float, **settings: object) -> Callable[[], np.ndarray]:
    """It takes nested lists. Making them is not timed, which favours it."""
    import mdpsolver

    def split(items: list, cuts: np.ndarray) -> list[list]:
        return [items[a:b] for a, b in zip(cuts[:-1].tolist(), cuts[1:].tolist(), strict=True)]

    heads = np.searchsorted(model.state, np.arange(model.P.shape[1] + 1))
    rewards = split(model.reward.tolist(), heads)
    chances, columns = (split(split(a.tolist(), model.P.indptr), heads) for a in (model.P.data, model.P.indices))

    def run() -> np.ndarray:
        problem = mdpsolver.model()
        problem.mdp(discount=model.discount, rewards=rewards, tranMatProbs=chances, tranMatColumns=columns)
        problem.solve(tolerance=tol, **settings)
        return np.array(problem.getValueVector())

    return run


PEERS: dict[str, Contender] = {
    **{f"QuantEcon mpi k={k}": partial(quantecon, method="mpi", k=k) for k in (20, 100, 5, 500)},
    "QuantEcon pi": partial(quantecon, method="pi"),
    **{f"MDPSolver mpi {k}": partial(mdpsolver, algorithm="mpi", parIterLim=k) for k in (100, 10)},
    "MDPSolver mpi gs": partial(mdpsolver, algorithm="mpi", update="gs", parallel=False),
    "MDPSolver pi": partial(mdpsolver, algorithm="pi"),
    "MDPSolver vi": partial(mdpsolver, algorithm="vi"),
}


def _timed_runs(contender: Contender, model: Arrays, tol: float, pipe) -> None:
    run = contender(model, tol)
    pipe.send(None)
    while True:
        began = time.perf_counter()
        value = run()
        pipe.send((time.perf_counter() - began, value))
        pipe.recv()


def measure(contender: Contender, model: Arrays, tol: float, limit: float) -> tuple[float, np.ndarray | None]:
    """The best time of a few runs and the answer, or infinity if one takes over `limit` seconds or fails."""
    context = multiprocessing.get_context("fork")
    pipe, other_end = context.Pipe()
    process = context.Process(target=_timed_runs, args=(contender, model, tol, other_end))
    process.start()
    other_end.close()
    times, value = [], None
    try:
        pipe.recv()
        while len(times) < MOST_RUNS and sum(times) < ENOUGH_SECONDS and pipe.poll(limit):
            seconds, value = pipe.recv()
            times.append(seconds)
            pipe.send(None)
    except EOFError:
        pass
    process.join(0.5 * (value is None))
    if process.exitcode == 1:
        raise SystemExit("A contender raised an exception, which is no measurement.")
    process.kill()
    process.join()
    return min(times, default=math.inf), value


def compare(model: Arrays, limit: float, peers: dict[str, Contender]) -> tuple[float, float, str, float]:
    """Our seconds and verified error; the best peer setting and its seconds."""
    # The reference comes from mdpkit, but what is trusted is only the bound that SciPy puts on it.
    try:
        reference = ours(model, tol=TOL / 1000)()
    except mk.ToleranceError as error:
        reference = ours(model, tol=error.reachable)()
    reference_error = residual_bound(model, reference)

    def error_of(value: np.ndarray) -> float:
        return min(residual_bound(model, value), np.abs(value - reference).max() + reference_error)

    seconds, value = measure(lambda model, _: ours(model), model, TOL, limit)
    if value is None or error_of(value) > TOL:
        raise SystemExit("mdpkit gave no verified answer in time.")
    best, best_seconds = f"none within {limit:g} s", limit
    for name, peer in peers.items():
        for tol in (2 * TOL, TOL / 10):  # both peers aim for half of their tolerance
            taken, answer = measure(peer, model, tol, min(limit, 2 * best_seconds + 1))
            verified = answer is not None and error_of(answer) <= TOL
            note = "out of time" if answer is None else f"{taken:.3f} s, error {error_of(answer):.1e}"
            print(f"    {name}, tolerance {tol:g}: {note}", flush=True)
            if verified and taken < best_seconds:
                best, best_seconds = name, taken
            if verified or taken > best_seconds:
                break
    return seconds, error_of(value), best, best_seconds


def plot(times: dict[str, tuple[float, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.4), layout="constrained")
    axes, (own, peer) = figure.subplots(), np.transpose(list(times.values()))
    axes.hlines(list(times), own, peer, color="0.8", zorder=0)
    axes.scatter(own, list(times), label="mdpkit, default")
    axes.scatter(peer, list(times), marker="s", label="best peer setting")
    for name, (seconds, peer_seconds) in times.items():
        where = math.sqrt(seconds * peer_seconds), name
        axes.annotate(f"{peer_seconds / seconds:.1f}x", where, (0, 3), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="seconds to build and solve", ylim=(len(times) - 0.5, -0.8))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SUITE), help=f"any of {', '.join(SUITE)}")
    parser.add_argument("--limit", type=float, default=30, help="seconds that one solve may take")
    parser.add_argument("--renumber", action="store_true", help="shuffle the states")
    parser.add_argument("--peer", choices=["QuantEcon", "MDPSolver"], help="leave out the other")
    parser.add_argument("--plot", metavar="FILE", help="draw the times")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(SUITE):
        parser.error(f"no model {unknown.pop()}; choose from {', '.join(SUITE)}")

    for name in ("QuantEcon mpi k=20", "QuantEcon pi"):  # compile before forking
        PEERS[name](SUITE["queue"](200), TOL)()
    peers = {name: peer for name, peer in PEERS.items() if name.startswith(arguments.peer or "")}
    rows, ratios, times = [], [], {}
    for name in arguments.models:
        print(name, flush=True)
        model = renumbered(SUITE[name]()) if arguments.renumber else SUITE[name]()
        seconds, error, peer, peer_seconds = compare(model, arguments.limit, peers)
        ratios.append(peer_seconds / seconds)
        times[name] = seconds, peer_seconds
        size = f"{model.P.shape[1]:,} | {model.P.nnz:,}"
        rows.append(
            f"| {name} | {size} | {seconds:.3f} | {error:.0e} | {peer} | {peer_seconds:.3f} | {ratios[-1]:.1f}x |"
        )
    print("\n| Model | States | Transitions | mdpkit (s) | Verified error | Best peer setting | Peer (s) | Speed-up |")
    print("|---|--:|--:|--:|--:|---|--:|--:|", *rows, sep="\n")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}x, least {min(ratios):.1f}x")
    if arguments.plot:
        plot(times, arguments.plot)


if __name__ == "__main__":
    main()
