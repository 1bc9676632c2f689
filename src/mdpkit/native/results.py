"""Solutions, evaluations and policies in the native file."""

import contextlib
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from mdpkit.bellman.operator import Range
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.problem import CRITERIA
from mdpkit.errors import ModelError
from mdpkit.methods.certifier import Enclosure
from mdpkit.methods.driver import Step
from mdpkit.model.labels import Labels
from mdpkit.model.matching import LabelledValues, by_state, same_labels
from mdpkit.model.outline import Outline
from mdpkit.model.rows import offsets
from mdpkit.model.terms import signed
from mdpkit.native.archive import Archive, write_archive
from mdpkit.native.packing import Fields, pack_labels, pack_outline, unpack_outline
from mdpkit.native.times import read_by_time, write_by_time
from mdpkit.policy.base import Policy
from mdpkit.policy.schedule import PolicyByTime, PolicySequence, Schedule, ScheduledPolicy
from mdpkit.policy.table import TablePolicy
from mdpkit.results.horizon import HorizonSolution
from mdpkit.results.solution import Evaluation, Solution
from mdpkit.results.times import EvaluationByTime

_SCHEDULE_ARRAYS = Schedule._fields[1:]


def write_result(result: Evaluation, path: Path) -> None:
    if isinstance(result, EvaluationByTime):
        write_by_time(result, path)
        return
    mdp, criterion = result.mdp, result.judged_by
    fields: Fields = pack_outline(mdp, Labels("action", 0))
    for name in ("criterion", "horizon", "error_bound", "value", "lower", "upper"):
        fields[name] = getattr(result, name)
    if result.enclosure.future is not None:
        fields["future"] = signed(result.enclosure.future, mdp.sense)
    if result.sampling is not None:
        fields["sampling"] = result.sampling
    if result.may_never_end is not None:
        fields["may_never_end"] = result.may_never_end
    if result.criterion == "average":
        fields["gain_bounds"] = result.gain_bounds
    if isinstance(criterion, Horizon):
        fields["discounts"] = criterion.discounts
        fields["terminal_values"] = by_state(criterion.terminal_values or 0.0, mdp.state_labels, "terminal_values")
    if not isinstance(result, Solution):
        with contextlib.suppress(ModelError):  # its values are worth saving, even if a file cannot hold its actions
            if same_labels(result.table.states, mdp.state_labels):
                fields |= pack_policy(result.bare())
        write_archive(path, "evaluation", fields)
        return
    fields |= pack_policy(result.bare())
    fields |= {"method": result.method, "converged": result.converged, "history": np.array(result.history, float)}
    if result.sampling is not None:
        fields["loss_bound"] = result.loss_bound
    if result.occupancy is not None:
        fields["occupancy"] = result.occupancy
    write_archive(path, "solution", fields)


def pack_policy(policy: Policy) -> Fields:
    table = policy.at_time(0)
    assert isinstance(table, TablePolicy)
    fields = pack_labels(table.actions, "actions") | {"policy": table.likeliest}
    if isinstance(policy, ScheduledPolicy):
        fields |= {f"schedule_{name}": getattr(policy.schedule, name) for name in _SCHEDULE_ARRAYS}
    elif table.probability is not None:
        tables = policy.tables if isinstance(policy, PolicySequence) else [table]
        fields |= {"policy_counts": np.diff(table.first).astype(np.int64), "policy_actions": table.code}
        fields["policy_probabilities"] = np.array([own.probability for own in tables])
    return fields


def unpack_policy(archive: Archive, mdp: Outline, horizon: int | None = None) -> Policy:
    states, actions = mdp.state_labels, mdp.action_labels
    if "schedule_policies" in archive:
        assert horizon is not None
        schedule = Schedule(actions, *(archive[f"schedule_{name}"] for name in _SCHEDULE_ARRAYS))
        return ScheduledPolicy(states, offsets(~mdp.terminal), schedule, horizon)
    if "policy_probabilities" in archive:
        first = offsets(archive.array("policy_counts", "i", mdp.n_states))
        codes = archive.array("policy_actions", "iu", int(first[-1]))
        rows = archive.array("policy_probabilities", "f", -1, len(codes))
        tables = [TablePolicy(states, first, actions, codes, row) for row in rows]
        return PolicySequence(states, tables) if len(tables) == horizon else tables[0]
    if horizon == 0:
        return PolicySequence(states, [])
    return TablePolicy.of_codes(mdp, actions, archive.array("policy", "i", mdp.n_states)[~mdp.terminal])


def read_result(archive: Archive) -> Evaluation:
    if "times" in archive:
        return read_by_time(archive)
    result = _read_result(archive)
    if "may_never_end" in archive:
        result.may_never_end = bool(archive["may_never_end"])
    if "sampling" in archive:
        result.sampling = archive.array("sampling", "f", 3, result.mdp.n_states + 1)
        if isinstance(result, Solution):
            result.loss_bound = archive["loss_bound"]
    return result


def _read_result(archive: Archive) -> Evaluation:
    mdp = unpack_outline(archive)
    enclosure, horizon = _enclosure(archive, mdp), archive["horizon"]
    criterion = CRITERIA[archive["criterion"]] if horizon is None else _horizon(archive, mdp)
    policy = unpack_policy(archive, mdp, horizon) if "policy" in archive else None
    if archive.kind != "solution":
        return Evaluation(mdp, criterion, enclosure, lambda: policy or _no_policy())
    history = [Step(int(count), *rest) for count, *rest in archive.array("history", "f", -1, 3).tolist()]
    if isinstance(criterion, Horizon):
        assert isinstance(policy, PolicyByTime)
        return HorizonSolution(mdp, criterion, enclosure, policy, history)
    solution = Solution(
        mdp,
        criterion,
        enclosure,
        lambda: policy or _no_policy(),
        archive["method"],
        history,
        converged=archive["converged"],
    )
    if "occupancy" in archive:
        solution.occupancy = archive.array("occupancy", "f", mdp.n_pairs)
    return solution


def _no_policy() -> NoReturn:
    raise ModelError("This file holds a policy's values, but not the policy. Evaluate it again, and save that.")


def _horizon(archive: Archive, mdp: Outline) -> Horizon:
    final = None
    if "terminal_values" in archive:
        final = LabelledValues(mdp.state_labels, archive.array("terminal_values", "f", mdp.n_states), mdp.sense)
    return Horizon(archive["horizon"], final, discounts="discounts" not in archive or archive["discounts"])


def _enclosure(archive: Archive, mdp: Outline) -> Enclosure:
    def rewards(name: str) -> Any:
        return signed(archive.array(name, "f", mdp.n_states), mdp.sense)

    error, future = float(archive["error_bound"]), rewards("future") if "future" in archive else None
    if archive["criterion"] == "average":
        zeros = np.zeros(mdp.n_states)
        gain = Range(*sorted(signed(bound, mdp.sense) for bound in archive["gain_bounds"]))
        return Enclosure(zeros, zeros, zeros, gain, error, future)
    worse, better = ("lower", "upper") if mdp.sense == "max" else ("upper", "lower")
    return Enclosure(rewards(worse), rewards("value"), rewards(better), Range(0.0, 0.0), error, future)
