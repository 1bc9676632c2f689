"""The results for a list of models in the native file. The arrays of all times are joined end to end."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from mdpkit.bellman.operator import Range
from mdpkit.criteria.criterion import Criterion
from mdpkit.criteria.horizon import Horizon
from mdpkit.criteria.problem import CRITERIA
from mdpkit.criteria.season import Moment
from mdpkit.methods.certifier import Enclosure
from mdpkit.methods.driver import Step
from mdpkit.model.labels import Labels
from mdpkit.model.matching import LabelledValues
from mdpkit.model.outline import Outline
from mdpkit.model.rows import offsets
from mdpkit.model.terms import check_sense, signed
from mdpkit.native.archive import Archive, write_archive
from mdpkit.native.packing import Fields, pack_labels, unpack_labels
from mdpkit.policy.table import TablePolicy
from mdpkit.results.solution import Solution
from mdpkit.results.times import EvaluationByTime, SolutionByTime
from mdpkit.runtime.jit import Array, Ints


def write_by_time(result: EvaluationByTime, path: Path) -> None:
    mdps, criterion = [moment.mdp for moment in result.moments], result.judged_by
    fields: Fields = {name: getattr(result, name) for name in ("criterion", "horizon", "times", "sense")}
    fields |= {"discount": np.array([mdp.discount for mdp in mdps]), "counts": np.array([mdp.counts for mdp in mdps])}
    fields["error_bound"] = np.array([moment.enclosure.error_bound for moment in result.moments])
    fields["terminal"] = np.concatenate([mdp.terminal for mdp in mdps])
    fields["terminal_worth"] = signed(np.concatenate([mdp.terminal_reward[mdp.terminal] for mdp in mdps]), result.sense)
    for name in ("bias",) if result.criterion == "average" else ("value", "lower", "upper"):
        fields[name] = np.concatenate([getattr(result.alone(time), name) for time in range(result.times)])
    if result.criterion == "average":
        fields["gain_bounds"] = result.gain_bounds
    if result.mdp.start is not None:
        fields["start"] = result.mdp.start
    if isinstance(criterion, Horizon):
        final = criterion.terminal_values
        assert isinstance(final, LabelledValues)
        fields |= {"discounts": criterion.discounts, "terminal_values": final.values}
        fields |= pack_labels(final.states, "final_states")
    if isinstance(result, Solution):
        fields |= {"method": result.method, "converged": result.converged, "history": np.array(result.history, float)}
    fields |= _pack_states([mdp.state_labels for mdp in mdps]) | _pack_tables([own.table for own in result.moments])
    write_archive(path, "solution" if isinstance(result, Solution) else "evaluation", fields)


def _pack_states(labels: list[Labels]) -> Fields:
    """Each distinct list once. `states_of` says which one a time has."""
    distinct = {id(own): own for own in labels}
    numbers = {key: number for number, key in enumerate(distinct)}
    fields: Fields = {"states_of": np.array([numbers[id(own)] for own in labels])}
    for number, own in enumerate(distinct.values()):
        fields |= pack_labels(own, f"states_{number}")
    return fields


def _pack_tables(tables: list[TablePolicy]) -> Fields:
    whole = TablePolicy.joined(Labels("state", 0), tables)
    fields = pack_labels(whole.actions, "actions") | {
        "policy_counts": np.diff(whole.first),
        "policy_actions": whole.code,
    }
    if whole.probability is not None:
        fields["randomised"] = np.array([table.probability is not None for table in tables])
        fields["policy_probabilities"] = whole.probability
    return fields


def read_by_time(archive: Archive) -> EvaluationByTime:
    times, sense = archive["times"], archive["sense"]
    check_sense(sense)
    numbers = archive.array("states_of", "i", times).tolist()
    distinct = {number: unpack_labels(archive, f"states_{number}", "state") for number in set(numbers)}
    states = [distinct[number] for number in numbers]
    sizes = np.array(list(map(len, states)))
    terminal = _split(archive, "terminal", "b", sizes)
    worths = _split(archive, "terminal_worth", "f", np.array([own.sum() for own in terminal]))
    discounts, counts = archive.array("discount", "f", times).tolist(), archive.array("counts", "i", times, 2).tolist()
    mdps = []
    for time, ends in enumerate(terminal):
        worth = np.zeros(len(ends))
        worth[ends] = signed(worths[time], sense)
        terms = None, discounts[time], sense, ends, tuple(counts[time]), Labels("action", 0)
        mdps.append(Outline(states[time], worth, *terms))
    if "start" in archive:
        mdps[0] = dataclasses.replace(mdps[0], start=archive.array("start", "f", len(states[0])))
    parts = zip(mdps, _enclosures(archive, sizes), _tables(archive, states, sizes), strict=True)
    moments = list(itertools.starmap(Moment, parts))
    if archive.kind != "solution":
        return EvaluationByTime(moments, _criterion(archive))
    history = [Step(int(count), *rest) for count, *rest in archive.array("history", "f", -1, 3).tolist()]
    return SolutionByTime(moments, _criterion(archive), archive["method"], history, converged=archive["converged"])


def _split(archive: Archive, name: str, kinds: str, sizes: Ints) -> list[Array]:
    return np.split(archive.array(name, kinds, int(sizes.sum())), sizes.cumsum()[:-1])


def _criterion(archive: Archive) -> Criterion:
    if archive["horizon"] is None:
        return CRITERIA[archive["criterion"]]
    states = unpack_labels(archive, "final_states", "state")
    final = LabelledValues(states, archive.array("terminal_values", "f", len(states)), archive["sense"])
    return Horizon(archive["times"], final, discounts=archive["discounts"])


def _enclosures(archive: Archive, sizes: Ints) -> list[Enclosure]:
    sense, errors = archive["sense"], archive.array("error_bound", "f", len(sizes)).tolist()

    def rewards(name: str) -> list[Any]:
        return [signed(own, sense) for own in _split(archive, name, "f", sizes)]

    if archive["criterion"] == "average":
        gain = Range(*sorted(signed(bound, sense) for bound in archive["gain_bounds"]))
        return [Enclosure(0 * bias, 0 * bias, 0 * bias, gain, errors[0], bias) for bias in rewards("bias")]
    names = ("lower", "value", "upper") if sense == "max" else ("upper", "value", "lower")
    parts = zip(*map(rewards, names), errors, strict=True)
    return [Enclosure(low, middle, high, Range(0.0, 0.0), error) for low, middle, high, error in parts]


def _tables(archive: Archive, states: list[Labels], sizes: Ints) -> list[TablePolicy]:
    actions = unpack_labels(archive, "actions", "action")
    firsts = list(map(offsets, _split(archive, "policy_counts", "i", sizes)))
    entries = np.array([first[-1] for first in firsts])
    chances: list[Array | None] = [None] * len(sizes)
    if "randomised" in archive:
        every = _split(archive, "policy_probabilities", "f", entries)
        chances = [
            every[time] if own else None for time, own in enumerate(archive.array("randomised", "b", len(sizes)))
        ]
    parts = zip(states, firsts, _split(archive, "policy_actions", "i", entries), chances, strict=True)
    return [TablePolicy(own, first, actions, code, chance) for own, first, code, chance in parts]
