"""Solutions and evaluations in the native file."""

from pathlib import Path

import numpy as np

from mdpkit.bellman.operator import Range
from mdpkit.methods.certifier import Answer
from mdpkit.methods.driver import Step
from mdpkit.model.labels import Labels
from mdpkit.model.terms import signed
from mdpkit.native.archive import Archive, write_archive
from mdpkit.native.packing import pack_outline, unpack_outline
from mdpkit.policy.schedule import Schedule
from mdpkit.results.horizon import HorizonSolution
from mdpkit.results.solution import Evaluation, Solution


def write_result(result: Evaluation, path: Path) -> None:
    fields = {
        name: getattr(result, name) for name in ("criterion", "horizon", "error_bound", "value", "lower", "upper")
    }
    if result.answer.future is not None:
        fields["future"] = signed(result.answer.future, result.mdp.sense)
    if result.criterion == "average":
        fields["gain_bounds"] = result.gain_bounds
    if not isinstance(result, Solution):
        write_archive(path, "evaluation", pack_outline(result.mdp, Labels("action", 0)) | fields)
        return
    labels, codes = result.chosen
    fields |= {"policy": result.mdp.by_state(codes, -1), "history": np.array(result.history, float)}
    fields |= {"method": result.method, "converged": result.converged}
    fields |= {} if result.occupancy is None else {"occupancy": result.occupancy}
    if isinstance(result, HorizonSolution):
        fields |= {f"schedule_{name}": getattr(result.schedule, name) for name in Schedule._fields[1:]}
        fields["terminal_values"] = result.terminal_values
    write_archive(path, "solution", pack_outline(result.mdp, labels) | fields)


def read_result(archive: Archive) -> Evaluation:
    mdp, criterion = unpack_outline(archive), archive["criterion"]
    n, sides = mdp.n_states, 1 if mdp.sense == "max" else -1
    low, middle, high = (
        signed(archive.array(name, "f", n), mdp.sense) for name in ("lower", "value", "upper")[::sides]
    )
    offset, future = (
        Range(0.0, 0.0),
        signed(archive.array("future", "f", n), mdp.sense) if "future" in archive else None,
    )
    if criterion == "average":
        low = middle = high = np.zeros(n)
        offset = Range(*(signed(bound, mdp.sense) for bound in archive["gain_bounds"][::sides]))
    choice = archive.array("policy", "i", n) if archive.kind == "solution" else np.empty(0)
    answer = Answer(low, middle, high, offset, float(archive["error_bound"]), choice, future)
    if archive.kind != "solution":
        result = Evaluation(mdp, answer, criterion)
        result.horizon = archive["horizon"]
        return result
    history = [Step(int(count), *rest) for count, *rest in archive.array("history", "f", -1, 3).tolist()]
    if criterion == "horizon":
        schedule = Schedule(mdp.action_labels, *(archive[f"schedule_{name}"] for name in Schedule._fields[1:]))
        return HorizonSolution(mdp, answer, history, schedule, archive.array("terminal_values", "f", n))
    solution = Solution(mdp, answer, criterion, archive["method"], history, converged=archive["converged"])
    solution.occupancy = archive.array("occupancy", "f", mdp.n_pairs) if "occupancy" in archive else None
    return solution
