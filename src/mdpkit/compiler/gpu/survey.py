"""List a model's states, and check all of its transitions on the card. Nothing of them is stored."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mdpkit.compiler.deferred import Deferred
from mdpkit.compiler.diagnose import check_state
from mdpkit.compiler.gpu.device import AT, SHARE, Failure, device
from mdpkit.compiler.obstacles import Obstacle
from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.runner import Runner, run_compiled
from mdpkit.compiler.stages import Forbidding, Place, Staging, place_of
from mdpkit.compiler.states import states_of
from mdpkit.compiler.survey import Marks, Survey, survey_states
from mdpkit.compiler.tabulate import Size, start_of, worth_in
from mdpkit.errors import DeviceError, ModelError
from mdpkit.model.functions import Model
from mdpkit.model.labels import Labels
from mdpkit.model.terms import start_distribution
from mdpkit.runtime.jit import Array, Ints, frozen

_SAMPLED_STATES = 3  # for an estimate that only tells how many states to list part-way through a period


class Pass(NamedTuple):
    """The decision, or a chance step, from each state of one list to those of the next."""

    dynamics: Dynamics
    index: Any
    length: int
    """Of the first list."""
    survey: Survey
    idle: Array


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Surveyed(Deferred):
    runner: Runner
    passes: list[Pass]
    """The decision comes first."""

    @property
    def n_pairs(self) -> int:
        return self.passes[0].survey.pairs

    @property
    def n_transitions(self) -> int:
        return sum(each.survey.outcomes for each in self.passes)

    def chosen_in(self, states: Ints | slice, choices: Array) -> tuple[Labels, Ints]:
        return self.runner.encode("action", choices, exact=False)


def surveyed_on_device(model: Model, max_states: int | None, threads: int | None) -> Surveyed:
    states = states_of(model, max_states)
    try:
        runner, passes = run_compiled(model, lambda runner: (runner, _passes(runner, states)), "gpu", threads)
    except Obstacle as obstacle:
        check_state(model, model.some_state(), states)  # a fault of the model may be the cause
        raise DeviceError(f"The model cannot run on a GPU. {obstacle} Or leave out device=.") from None

    def unchanged() -> bool:
        try:
            return [now.survey for now in _passes(runner, states)] == [before.survey for before in passes]
        except (ModelError, Obstacle):
            return False

    start = start_distribution(start_of(model), states, normalize=False)
    listed = states, worth_in(model, states), start, model.discount, model.sense
    return Surveyed(*listed, model, threads, {"idle": frozen(passes[0].idle)}, unchanged, runner=runner, passes=passes)


def _passes(runner: Runner, states: Labels) -> list[Pass]:
    model, index, blame = runner.model, runner.index(states), runner.blame_state(states)
    if model.then:
        size = Size.of_backup(model, states, _SAMPLED_STATES)
        staging = _StagingOnDevice(runner, runner.steps[0], states, index, size, blame)
        try:
            staging.cut()
        except Forbidding:
            if len(model.then) > 1:  # a walk of the whole period would need lists
                raise Obstacle("A function of then= forbids an action. Leave it out of actions() instead.") from None
        else:
            return staging.passes
    own = place_of(runner, states, index)
    return [_surveyed(runner, runner.dynamics, own, own, blame)[0]]


class _StagingOnDevice(Staging):
    def cut(self) -> None:
        self.passes: list[Pass] = []
        super().cut()

    def _add(self, dynamics: Dynamics, target: Place, blame: Callable[[int], None]) -> None:
        def blame_chance(position: int) -> None:
            blame(position)
            raise Forbidding  # the one other way in which the only action of a state can fail

        found, reached = _surveyed(self._runner, dynamics, self._source, target, blame_chance if self._first else blame)
        self.passes.append(found)
        self._source = target._replace(reached=device().get(reached))


def _surveyed(
    runner: Runner, dynamics: Dynamics, source: Place, target: Place, blame: Callable[[int], None]
) -> tuple[Pass, Any]:
    """Also returns which states of the target are reached, on the card."""
    gpu, n, index = device(), source.length, runner.crossing(source.index, source.kind, target.index)
    no_column, marks = runner.empty(target.kind, 0), Marks.of(n, target.length, lines=False)
    on_card = Marks(gpu.card.empty(n, bool), gpu.put(marks.lines), gpu.card.zeros(target.length, bool))

    def repeat_on_cpu(begin: int, end: int) -> None:
        """That raises, in the usual words, whatever is not particular to a GPU."""
        runner.call(survey_states, blame, dynamics, index, begin, end, 1, no_column, marks)

    try:
        found = gpu.results(survey_states, n, AT, *gpu.put((dynamics, index)), *SHARE, gpu.put(no_column), on_card)
    except Failure as failure:
        blame(failure.position)
        repeat_on_cpu(failure.position, failure.position + 1)
        raise Obstacle(f"State {source.label(failure.position)!r} passes a check only on the CPU.") from None
    except (DeviceError, Obstacle):
        raise
    except Exception:
        repeat_on_cpu(0, 0)
        raise
    pairs, outcomes, checksums, *extremes = found
    totals = pairs.sum(), outcomes.sum(), np.bitwise_xor.reduce(checksums), *(each.max() for each in extremes)
    return Pass(dynamics, index, n, Survey(*(x.item() for x in totals)), gpu.get(on_card.idle)), on_card.reached
