"""`solve`: check the settings, choose the criterion and the operator, run the method."""

import math
import numbers
import os
import warnings
from typing import Any

from mdpkit.bellman.operator import Backup, Operator
from mdpkit.bellman.storage.choice import operator_of
from mdpkit.bellman.storage.distributed.parts import Part, part_of
from mdpkit.compiler.implicit import enumerated
from mdpkit.criteria.problem import criterion_of, posed
from mdpkit.errors import ConvergenceWarning, ToleranceError
from mdpkit.exact.checkpoint import Checkpoint
from mdpkit.exact.horizon import induce
from mdpkit.methods.asynchronous import Asynchronous
from mdpkit.methods.auto import adaptive
from mdpkit.methods.certifier import Discounted, Method
from mdpkit.methods.driver import Run, Step, run
from mdpkit.methods.enhanced import EnhancedPolicyIteration
from mdpkit.methods.goal import Goal
from mdpkit.methods.modified import modified_policy_iteration
from mdpkit.methods.policy import policy_iteration
from mdpkit.methods.value import value_iteration
from mdpkit.model.arguments import check_count, check_model, check_setting
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.policy.schedule import Recorder
from mdpkit.results.horizon import HorizonSolution
from mdpkit.results.solution import Evaluation, Interrupted, Solution
from mdpkit.results.values import start_values, values_by_state
from mdpkit.runtime.jit import Floats
from mdpkit.runtime.progress import Progress
from mdpkit.runtime.team import team_of

METHODS: dict[str, Method] = {
    "auto": adaptive,
    "value": value_iteration,
    "policy": policy_iteration,
    "modified": modified_policy_iteration,
}
STORED_METHODS = ("enhanced", "async", "lp")

_CAUSES: dict[tuple[str, str | None], str] = {
    ("average", "rounding"): "rounding, or by an average that depends on the start,",
    ("total", "rounding"): "rounding, over policies that take too many steps to end,",
}
_APPLICABLE = {
    "discounted": ("a discount below 1", (*METHODS, *STORED_METHODS)),
    "total": ("a discount of 1", ("auto", "value", "policy")),
    "average": ("the average criterion", ("auto", "value", "policy")),
    "horizon": ("a finite horizon", ("auto", "value")),
}


def solve(
    model: Model | MDP | Part,
    method: str = "auto",
    tol: float | None = None,
    initial: Any = None,
    max_iter: int | None = None,
    time_limit: float | None = None,
    threads: int | None = None,
    *,
    criterion: str | None = None,
    horizon: int | None = None,
    terminal_values: Any = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    comm: Any = None,
    store: bool | None = None,
    max_states: int | None = None,
    sweeps: Any = None,
    exploration: Any = None,
) -> Solution:
    """The optimal value, with proven bounds, and an optimal policy.

    The value is the expected discounted sum of payoffs: until the process ends, or over `horizon` steps and then
    `terminal_values`. With criterion="average" it is the long-run payoff per step, and the discount plays no part.

    `tol` is the largest error allowed in any state's value. By default it is 1e-6; tighter if all values are below 1;
    and looser only if float64 cannot certify that. A `tol` given and out of reach raises `ToleranceError`.
    `initial` is a value per state, or an earlier result, to start from. If `max_iter` or `time_limit` (in seconds) ends
    the solve, it warns and returns bounds that still hold, with `converged=False`. Ctrl-C raises `Interrupted`, which
    holds such a solution. `checkpoint` names an .npz file to resume from and to keep up to date.

    A `Model`'s states are listed as by `tabulate`. Its transitions are stored if they fit and recomputed if not, unless
    `store` says which. `sweeps` and `exploration` are the m and the ν of method "enhanced".
    With an mpi4py communicator as `comm`, its ranks share out the states, and each gets the whole solution.
    """
    model = model if isinstance(model, Part) else check_model(model, undiscounted=True)
    criterion = criterion_of(model, criterion, horizon, terminal_values)
    _check_method(method, criterion, store, has_settings=not (sweeps is None and exploration is None))
    check_setting("tol", tol, numbers.Real, math.ulp(0), "a number above 0")
    check_setting("time_limit", time_limit, numbers.Real, 0, "a number of seconds")
    check_count("max_iter", max_iter)
    check_count("threads", threads)
    iterative = {"initial": initial, "max_iter": max_iter, "time_limit": time_limit, "checkpoint": checkpoint}
    for name in (name for name, value in iterative.items() if horizon and value is not None):
        raise ValueError(f"{name} does not apply to a finite horizon, which takes exactly that many backups. Omit it.")

    with team_of(comm) as team, Progress(wanted=progress and team.rank == 0) as line:
        goal = Goal(tol, max_iter, time_limit, team)
        file = Checkpoint(checkpoint, team) if checkpoint is not None else None
        if team.size > 1 or isinstance(model, Part):
            _check_distributed(method, criterion, store, exploration)
            mdp: Enumerated = part_of(model, team, max_states, threads)
        else:
            store = method in STORED_METHODS or criterion == "total" or store
            mdp = model if isinstance(model, MDP) else enumerated(model, store, max_states, threads)
        if horizon:
            return _over_horizon(mdp, operator_of(mdp, threads, None, team), int(horizon), terminal_values, goal, line)
        initial = (file and file.earlier(mdp, criterion)) or initial
        goal.warm, notes = initial is not None, initial.notes_for(mdp) if isinstance(initial, Evaluation) else None
        problem = posed(criterion, mdp, threads, notes, team, lazy=method == "value")
        iterate = _method(method, mdp, problem.operator, sweeps, exploration, cold=not goal.warm)
        solution, ending = _iterated(mdp, problem, method, iterate, start_values(mdp, initial), goal, line, file)

    if ending == "interrupted":
        raise Interrupted(solution)
    if tol is not None and tol < solution.error_bound < math.inf and ending in ("converged", "rounding"):
        raise ToleranceError(tol, _rounded_up(max(goal.floor, solution.error_bound)))
    if not solution.converged and team.rank == 0:
        cause = _CAUSES.get((criterion, ending), ending)
        warnings.warn(
            f"Stopped by {cause} after {solution.iterations:,} iterations, with an error of at most "
            f"{solution.error_bound:.3g} against a target of {goal.error:.3g}. The bounds still hold.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return solution


def _iterated(
    mdp: Enumerated,
    criterion: Discounted,
    method: str,
    iterate: Method,
    start: Floats | None,
    goal: Goal,
    line: Progress,
    file: Checkpoint | None,
) -> tuple[Solution, str | None]:
    def solution_of(state: Run, *, latest: bool = False) -> Solution:
        done = state.ending == "converged"
        answer = criterion.answer(state.latest if latest and not done else state.certificate)
        return Solution(mdp, answer, criterion.name, method, state.history, converged=done)

    def watch(state: Run) -> None:
        iteration, seconds, _ = state.history[-1]
        bound = state.certificate.error_bound
        line.show(seconds, lambda: f"iteration {iteration:,}: error at most {bound:.2g}, target {goal.error:.2g}")
        if file and not state.ending:
            file.keep(lambda: solution_of(state, latest=True))

    state = run(iterate, criterion, criterion.start(start), goal, watch)
    if state.ending == "interrupted" and isinstance(mdp, Part):
        raise KeyboardInterrupt  # the ranks have stopped at different places, and cannot gather an answer
    if file:
        file.keep(lambda: solution_of(state, latest=True), now=True)
    solution = solution_of(state)
    solution.occupancy, solution.notes = getattr(iterate, "occupancy", None), criterion.notes
    return solution, state.ending


def _over_horizon(
    mdp: Enumerated, operator: Operator, horizon: int, terminal_values: Any, goal: Goal, line: Progress
) -> HorizonSolution:
    final = values_by_state(mdp, terminal_values, "terminal_values")
    for careful in (False, True):
        recorder = Recorder(mdp)

        def each(backup: Backup, step: Step, recorder: Recorder = recorder) -> None:
            recorder.add(operator.to_numpy(backup.policy))
            line.show(step.seconds, lambda: f"step {step.iteration:,} of {horizon:,}")

        answer, history = induce([(horizon, operator)], final, goal, each)
        if careful or answer.error_bound <= goal.wanted_for(1):
            break
        operator.sharpen()
    if goal.tol is not None and answer.error_bound > goal.tol:
        raise ToleranceError(goal.tol, _rounded_up(answer.error_bound))
    worth = signed(operator.to_numpy(operator.vector(final)), mdp.sense)
    return HorizonSolution(mdp, answer, history, recorder.schedule(), worth)


def _check_method(method: str, criterion: str, store: bool | None, *, has_settings: bool) -> None:
    if method not in (*METHODS, *STORED_METHODS):
        raise ValueError(f"There is no method {method!r}. Choose from {', '.join((*METHODS, *STORED_METHODS))}.")
    case, methods = _APPLICABLE[criterion]
    if method not in methods:
        raise ValueError(f"Method {method} does not apply to {case}. Choose from {', '.join(methods)}.")
    if method != "enhanced" and has_settings:
        raise ValueError('sweeps and exploration belong to method="enhanced". Choose it, or leave them out.')
    if store is False and (method in STORED_METHODS or criterion == "total"):
        needy = f"Method {method}" if method in STORED_METHODS else "A discount of 1"
        raise ValueError(f"{needy} takes stored models only. Leave out store=False.")


def _check_distributed(method: str, criterion: str, store: bool | None, exploration: Any) -> None:
    obstacles = {
        "Method lp": method == "lp",
        "A discount of 1, without a horizon,": criterion == "total",
        "store=False": store is False,
        "A policy as the exploration": not isinstance(exploration, str | numbers.Real | None),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise ValueError(f"{obstacle} needs the whole model in one process. Run it without MPI.")


def _method(name: str, mdp: Enumerated, operator: Any, sweeps: Any, exploration: Any, *, cold: bool) -> Method:
    if name in METHODS:
        return METHODS[name]
    if name == "async":
        return Asynchronous(operator.stopping())
    if name == "enhanced":
        exploration = "greedy" if exploration is None else exploration
        return EnhancedPolicyIteration(operator.stopping(), sweeps, exploration, cold=cold)
    assert isinstance(mdp, MDP)
    from mdpkit.methods.lp import LinearProgramming  # HiGHS and SciPy are slow to import

    return LinearProgramming(mdp)


def _rounded_up(x: float) -> float:
    """To two digits, with a little room."""
    digit = 10.0 ** (math.floor(math.log10(x)) - 1)
    return float(f"{math.ceil(1.01 * x / digit) * digit:.2g}")
