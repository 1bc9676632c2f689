"""The Bellman operator on a GPU."""

import abc
from functools import partial

import numpy as np

from mdpkit.bellman.linear.polynomial import Step
from mdpkit.bellman.operator import Backup, LazyPolicy, Notes, Operator, Rounding, Vector
from mdpkit.bellman.rules.rule import Rule, apply_rule
from mdpkit.bellman.storage.gpu.audit import Audit
from mdpkit.bellman.storage.gpu.chain import DeviceChain
from mdpkit.bellman.storage.gpu.functions import DeviceFunctions
from mdpkit.bellman.storage.gpu.rows import DeviceRows, bytes_for_rows
from mdpkit.bellman.storage.gpu.transitions import Transitions
from mdpkit.bellman.storage.gpu.vectors import DeviceSpace
from mdpkit.bellman.storage.host import greedy_policy
from mdpkit.compiler.gpu.device import BEGIN, END, device
from mdpkit.compiler.gpu.survey import Surveyed
from mdpkit.errors import DeviceError
from mdpkit.model.enumerated import Enumerated
from mdpkit.model.mdp import MDP
from mdpkit.policy.table import TablePolicy
from mdpkit.runtime.jit import Array, Floats, Ints, as_unsigned

_BYTES_PER_STATE = 96  # the least that the default method's vectors take; only an early refusal rests on it

# Only speed rests on these.
_SHARE_PER_ROUND = 0.1  # of an evaluation's work, for backups after it; a solve that drags on needs ever more of them
_FINER = 0.1  # than the threshold for sweeps in place, since nothing else carries a better policy along
_BACKUPS_PER_LOOK = 8  # at whether they still move the values


def require_device_room(n_states: int, other_bytes: float = 0.0) -> None:
    size, free = _BYTES_PER_STATE * n_states + other_bytes, device().card.free_bytes()
    if size > free:
        raise DeviceError.no_room(size, free)


class _OnDevice(Operator):
    space: DeviceSpace
    _rule: Rule | None = None

    def __init__(self, model: Enumerated) -> None:
        require_device_room(model.n_states, bytes_for_rows(model) if isinstance(model, MDP) else 0)
        self._model, self._device = model, device()
        self.discount, self.work, self.notes = model.discount, model.n_transitions, Notes()
        self.space = DeviceSpace(self._device, model.n_states)
        self._transitions: Transitions
        if isinstance(model, Surveyed):
            self._transitions = DeviceFunctions(model, self.space)
        else:
            self._transitions = DeviceRows(model.stored(), self.space)
        ends = np.flatnonzero(model.terminal)
        self.has_terminals = len(ends) > 0
        self._ends = self._device.put((ends, model.terminal_reward[ends]))
        self._worth = self.vector(None) if self.has_terminals else None
        self._last: Backup | None = None

    def vector(self, values: Floats | None) -> Vector:
        if values is None:
            return self._pinned(self.space.combine())
        return self._pinned(self._device.put(np.asarray(values, float)))

    def to_numpy(self, vector: Vector) -> Array:
        return self._device.get(vector)

    def shifted(self, v: Vector, shift: float) -> Vector:
        return self._pinned(self.space.combine((1, v), plus=shift))

    def sharpen(self) -> None:
        self._transitions.sharpen()

    def backup(self, v: Vector, times: int = 1) -> Backup:
        out = self.space.empty()
        policy = self._back_up(v, self._worth_for(v), out)
        self._last = Backup(v, out, policy, *self.space.ranges(out, v), self._rounding())
        if not np.isfinite(self._last.change).all():  # its policy may have actions that were never checked
            raise DeviceError("The values have overflowed on the GPU. Leave out device= to solve on the CPU.")
        return self._last

    def audit(self) -> None:
        if (last := self._last) is not None:
            Audit(self._model, last, self.space.take).run(self._rule, self._transitions.part_way(last.source))

    @abc.abstractmethod
    def _back_up(self, v: Vector, worth: Vector, out: Vector) -> Vector:
        """out ← Tv. Returns the policy."""

    def _worth_for(self, v: Vector) -> Vector:
        """It is read only in terminal states, so without them any vector will do."""
        return v if self._worth is None else self._worth

    def _rounding(self) -> Rounding:
        return self._transitions.rounding()

    def _pinned(self, v: Vector) -> Vector:
        if self.has_terminals:
            self._device.each(_pin, len(self._ends[0]), BEGIN, *self._ends, v)
        return v


class DeviceOperator(_OnDevice):
    """With the maximum."""

    def __init__(self, model: Enumerated) -> None:
        super().__init__(model)
        cost = min(self._transitions.row_length * model.n_states / max(self.work, 1), 1) or 1
        self._chain = DeviceChain(
            self._transitions.step_of, self.space, self.discount, cost, self._transitions.row_length
        )
        self.gauss_seidel_pays = self.discount < 1
        self._steps_before, self._share = 0, 0.0

    def to_policy(self, policy: Vector) -> LazyPolicy:
        return greedy_policy(self._model, self.to_numpy(policy))

    def chain(self) -> DeviceChain:
        return self._chain

    def gauss_seidel(self, v: Vector, shift: float, bonus: float = 0.0, threshold: float | None = None) -> Vector:
        """A card takes all states at once, so plain backups stand in, in proportion to the last evaluation's work."""
        assert bonus == 0
        v, before = self.shifted(v, shift), self.space.empty()
        evaluation = (self._chain.steps - self._steps_before) * self._chain.cost
        self._steps_before, least_move = self._chain.steps, _FINER * (threshold or 0.0)
        self._share += _SHARE_PER_ROUND
        for made in range(1, 2 + int(self._share * evaluation)):
            self._transitions.maximise(v, self._worth_for(v), before)
            v, before = before, v
            if made % _BACKUPS_PER_LOOK == 0 and self.space.range_of_difference(v, before).radius <= least_move:
                break
        return v

    def _back_up(self, v: Vector, worth: Vector, out: Vector) -> Vector:
        return self._transitions.compact(self._transitions.maximise(v, worth, out))


class DeviceRuleOperator(_OnDevice):
    """With any other backup rule. Its policies are a probability for each pair."""

    def __init__(self, model: Enumerated, rule: Rule) -> None:
        super().__init__(model)
        first_pair = self._transitions.first_pair
        self._rule, self._rule_scale = rule, rule.rounding_scale(int(np.diff(first_pair).max()))
        self._first_pair, self._n_pairs = self._device.put(as_unsigned(first_pair)), int(first_pair[-1])

    def to_policy(self, policy: Vector) -> LazyPolicy:
        pairs = self._transitions.first_pair, *self._transitions.pair_actions()
        return partial(TablePolicy, self._model.state_labels, *pairs, self.to_numpy(policy))

    def chain(self) -> DeviceChain:
        return DeviceChain(self._step_of, self.space, self.discount, 1.0, self.work / self.space.n)

    def _back_up(self, v: Vector, worth: Vector, out: Vector) -> Vector:
        q = self._device.card.empty(self._n_pairs)
        self._transitions.q_factors(v, q)
        loop = apply_rule.py_func  # type: ignore[attr-defined]
        self._device.each(loop, self.space.n, BEGIN, END, self._rule, self._first_pair, worth, v, q, out)
        return q

    def _rounding(self) -> Rounding:
        return super()._rounding()._replace(rule_scale=self._rule_scale)

    def _step_of(self, policy: Vector) -> Step:
        futures = self._device.card.empty(self._n_pairs)

        def step(weight: float, y: Vector, factor: float, x: Vector, out: Vector) -> None:
            self._transitions.futures(x, futures)
            self._device.each(_mix, self.space.n, BEGIN, self._first_pair, policy, futures, weight, y, factor, out)

        return step


def _pin(k: int, ends: Ints, worth: Floats, v: Floats) -> None:
    v[ends[k]] = worth[k]


def _mix(
    state: int, first_pair: Ints, policy: Floats, futures: Floats, weight: float, y: Floats, factor: float, out: Floats
) -> None:
    total = 0.0
    for pair in range(first_pair[state], first_pair[state + 1]):
        if policy[pair] > 0:  # a forbidden action's future is NaN
            total += policy[pair] * futures[pair]
    out[state] = weight * y[state] + factor * total
