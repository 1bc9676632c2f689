"""`solve`: pose the problem, and run a method on it."""

import contextlib
import dataclasses
import math
import numbers
import os
import warnings
from functools import partial

import numpy as np

from mdpkit.bellman.capabilities import Capability
from mdpkit.bellman.rules import rule_of
from mdpkit.bellman.storage.choice import DeviceName, Storage
from mdpkit.bellman.storage.distributed.parts import Part
from mdpkit.criteria.criterion import Endless
from mdpkit.criteria.folded import folded
from mdpkit.criteria.problem import CriterionName, Problem, criterion_of
from mdpkit.criteria.season import Season, posed
from mdpkit.errors import ConvergenceWarning, DeviceError, ToleranceError
from mdpkit.exact.checkpoint import Checkpoint
from mdpkit.exact.induction import solve_over_horizon
from mdpkit.exact.logged import allow_for_sampling
from mdpkit.exact.times import ListedCourse, moments_of, season_of, solve_by_time
from mdpkit.methods.driver import Run, run
from mdpkit.methods.enhanced import Sweeps
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Method
from mdpkit.model.arguments import check_count, check_setting
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.matching import ByState
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import rewards_by_state
from mdpkit.model.timeline import Models, Timeline
from mdpkit.model.transforms.unrolling import Unrolled
from mdpkit.policy.exploration import ExplorationLike
from mdpkit.results.result import Interrupted, Result
from mdpkit.results.solution import Solution
from mdpkit.results.times import SolutionByTime
from mdpkit.runtime.progress import Progress
from mdpkit.runtime.team import Communicator, team_of


def solve(
    model: Models | Part,
    method: str = "auto",
    tol: float | None = None,
    initial: ByState | None = None,
    max_iter: int | None = None,
    time_limit: float | None = None,
    threads: int | None = None,
    *,
    criterion: CriterionName | None = None,
    horizon: int | None = None,
    terminal_values: ByState | None = None,
    repeat: bool | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    comm: "Communicator | None" = None,
    store: bool | None = None,
    max_states: int | None = None,
    device: DeviceName = "cpu",
    sweeps: Sweeps | None = None,
    exploration: ExplorationLike | None = None,
    **rule: float | None,
) -> Solution:
    """The optimal value of every state, between proven bounds, and an optimal policy.

    If a limit ends the solve, it warns and returns bounds that still hold, with `converged=False`. Ctrl-C raises
    `Interrupted`, which holds such a solution. For a model of `from_log`, the policy is chosen cautiously, and
    `estimate` and `interval` tell what it is really worth.

    Args:
        model: A stored model, or a `Model` whose states can be listed. A list of them is a finite horizon with a model,
            and a discount, for each time.
        method: "auto", "value", "policy", "modified", "enhanced", "async" or "lp". The default is nearly always best.
        tol: The largest error allowed in any state's value. By default it is 1e-6, or less for values below 1, and
            more only if float64 cannot certify that. One that is given and out of reach raises `ToleranceError`.
        initial: Values to start from: an earlier result, an array, a dict or a function of the state.
        max_iter: The most backups.
        time_limit: The most seconds.
        threads: How many to use; by default, all cores.
        criterion: "discounted", "total" for the plain sum of payoffs, or "average" for the long-run payoff per step.
            The last two ignore the discount. By default it is "total" if the discount is 1, and else "discounted".
        horizon: A number of decisions after which the sum stops.
        terminal_values: What each state is worth at the horizon, in any form that `initial` takes; 0 by default.
        repeat: Whether a list of models is a season, which begins again after its last time.
        progress: Whether a long solve shows a line of progress.
        checkpoint: An .npz file to resume from, and to keep up to date.
        comm: An mpi4py communicator. Its ranks share out the states, and each gets the whole solution.
        store: Whether to store a `Model`'s transitions or to recompute them; by default they are stored if they fit.
        max_states: The most states of a `Model` to list.
        device: "cpu"; "cuda" for an NVIDIA GPU, which raises `DeviceError` if it cannot be used; or "auto" for a GPU
            only where there is one and it should be quicker.
        sweeps: For method "enhanced", m: the sweeps between two improvements.
        exploration: For method "enhanced", ν: "greedy", "uniform", an ε that mixes the two, or a policy.
        **rule: A backup rule in place of the maximum. `temperature=τ` selects logit choice: the value is
            τ·log Σ exp(Q/τ), and the policy takes each action with probability exp((Q - V)/τ).

    Example:
        >>> solution = mk.solve(mk.load("examples/machine.csv", discount=0.95))
        >>> solution.action("Worn"), round(solution.value_of("Worn"), 2), solution.error_bound < 1e-6
        ('service', 214.16, True)
    """
    given: Model | MDP | Part | Timeline
    if isinstance(model, Part):
        given, chosen = model, criterion_of(model.discount, criterion, horizon, terminal_values)
    else:
        given, chosen = posed(model, repeat, criterion, horizon, terminal_values)
    check_setting("tol", tol, numbers.Real, math.ulp(0), "a number above 0")
    check_setting("time_limit", time_limit, numbers.Real, 0, "a number of seconds")
    check_count("max_iter", max_iter)
    check_count("threads", threads)
    iterative = {"initial": initial, "max_iter": max_iter, "time_limit": time_limit, "checkpoint": checkpoint}

    with team_of(comm) as team, Progress(wanted=progress and team.rank == 0) as line:
        problem = Problem(given, chosen, *rule_of(rule), Storage(threads, team, store, max_states).on(device))
        algorithm = problem.method(method, {"sweeps": sweeps, "exploration": exploration})
        for name, value in iterative.items():
            if value is not None:
                problem.require(frozenset({Capability.ENDLESS}), name, "Leave it out.")
        goal = Goal(tol, max_iter, time_limit, team)
        file = None if checkpoint is None else Checkpoint(checkpoint, team)
        needs = algorithm.needs | chosen.needs_for(given)
        solved = partial(_solved, needs=needs, name=method, method=algorithm, initial=initial, line=line, file=file)
        found = None
        if device == "auto" and problem.storage.gpu_should_win(given, needs):
            on_gpu = dataclasses.replace(problem, storage=problem.storage.on("cuda"))
            attempt = goal.part()  # if it fails, the CPU still has all of max_iter
            with contextlib.suppress(DeviceError):
                found = solved(on_gpu, goal=attempt)
                problem, goal = on_gpu, attempt
        solution, cause = found or solved(problem, goal=goal)

    if tol is not None and tol < solution.error_bound < math.inf and cause not in ("max_iter", "time_limit"):
        raise ToleranceError(tol, _rounded_up(max(goal.floor, solution.error_bound)))
    if not solution.converged and team.rank == 0:
        only_digits = tol is None and solution.error_bound <= goal.error
        target = (
            "but without six digits for the smallest values" if only_digits else f"against a target of {goal.error:.3g}"
        )
        warnings.warn(
            f"Stopped by {cause} after {solution.iterations:,} iterations, with an error of at most "
            f"{solution.error_bound:.3g} {target}. The bounds still hold.",
            ConvergenceWarning,
            stacklevel=2,
        )
    again = partial(solve, threads=threads, criterion=criterion, horizon=horizon, terminal_values=terminal_values)
    may_change = solution.converged and horizon is None and problem.rule is None
    solution = allow_for_sampling(solution, again, may_change=may_change)
    solution.device = problem.storage.device
    return solution


def _solved(
    problem: Problem,
    needs: frozenset[Capability],
    name: str,
    method: Method,
    initial: ByState | None,
    goal: Goal,
    line: Progress,
    file: Checkpoint | None,
) -> tuple[Solution, str | None]:
    """The solution, and what stopped it."""
    model, criterion = problem.model, problem.criterion
    if not isinstance(criterion, Endless):
        if isinstance(model, Timeline):
            return solve_by_time(problem, ListedCourse(problem, needs), goal, line), None
        return solve_over_horizon(problem, problem.storage.listed(model, needs), goal, line), None
    if isinstance(model, Timeline):
        if initial is not None or file:
            problem.require(frozenset({Capability.CONTRACTION}), "Resuming a season", "Start it afresh.")
        mdp: Enumerated = season_of(ListedCourse(problem, needs), criterion)
    else:
        mdp = problem.storage.listed(model, needs)
    initial = (file and file.earlier(mdp, criterion.name)) or initial
    return _iterate(problem, mdp, name, method, initial, goal, line, file)


def _iterate(
    problem: Problem,
    mdp: Enumerated,
    name: str,
    method: Method,
    initial: ByState | None,
    goal: Goal,
    line: Progress,
    file: Checkpoint | None,
) -> tuple[Solution, str | None]:
    criterion = problem.criterion
    assert isinstance(criterion, Endless)
    notes = initial.notes_for(mdp) if isinstance(initial, Solution) else None
    solved, start = criterion.solved_as(mdp), None
    if initial is not None:
        initial = initial.warm_start() if isinstance(initial, Result) else initial
        start = rewards_by_state(initial, mdp.state_labels, mdp.sense, "initial", guess=True)
        start = start if solved is mdp else np.pad(start, (0, solved.n_states - len(start)))
        goal.warm = True
    certifier = criterion.certifier(solved, problem.rule, method, problem.storage, notes)

    def solution_of(state: Run, *, latest: bool = False) -> Solution:
        done = state.ending == "converged"
        certificate = state.latest if latest and not done else state.certificate
        if isinstance(mdp, Season | Unrolled):
            moments = moments_of(mdp, state.certifier, certificate)
            return SolutionByTime(moments, criterion, name, state.history, converged=done)
        enclosure, policy = state.certifier.enclosure(certificate), state.certifier.policy(certificate)
        if solved is not mdp:
            enclosure, policy = folded(enclosure, policy, mdp.state_labels)
        return Solution(mdp, criterion, enclosure, policy, name, state.history, converged=done)

    def watch(state: Run) -> None:
        iteration, seconds, _ = state.history[-1]
        bound = state.certificate.error_bound
        line.show(seconds, lambda: f"iteration {iteration:,}: error at most {bound:.2g}, target {goal.error:.2g}")
        if file and not state.ending:
            file.keep(lambda: solution_of(state, latest=True))

    state = run(method.backups, certifier, certifier.start(start), goal, watch)
    if state.ending == "interrupted" and isinstance(mdp, Part):
        raise KeyboardInterrupt  # the ranks have stopped at different places, and cannot gather an answer
    if file:
        file.keep(lambda: solution_of(state, latest=True), now=True)
    solution = solution_of(state)
    solution.occupancy = certifier.notes.occupancy if certifier.notes else None
    if solution.occupancy is not None and solution.mdp.clock:
        solution.occupancy = solution.occupancy * solution.mdp.clock.tick
    # A GPU's notes would hold on to its memory.
    if problem.rule is None and solution.mdp is solved and problem.storage.device == "cpu":
        solution.notes = certifier.notes
    if state.ending == "interrupted":
        solution.device = problem.storage.device
        raise Interrupted(solution)
    return solution, certifier.stall_cause if state.ending == "rounding" else state.ending


def _rounded_up(x: float) -> float:
    """To two digits, with a little room."""
    digit = 10.0 ** (math.floor(math.log10(x)) - 1)
    return float(f"{math.ceil(1.01 * x / digit) * digit:.2g}")
