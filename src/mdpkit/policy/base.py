"""The one type of policy."""

import abc
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from mdpkit.compiler.primitives import draw
from mdpkit.compiler.runner import Runner
from mdpkit.errors import blaming
from mdpkit.model.display import Public
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP

if TYPE_CHECKING:
    from mdpkit.policy.table import TablePolicy

InLoop = tuple[Any, tuple[Any, ...]]
"""f and arguments, such that a simulation's loop gets an action from f(state, a uniform number, *arguments)."""


class Policy(Public, abc.ABC):
    """What to do in each state. Every result is one, and so is a subclass of your own that defines `action`."""

    _public: ClassVar[tuple[str, ...]] = ("action",)

    @abc.abstractmethod
    def action(self, state: Any) -> Any:
        """The action to take in `state`; {action: probability} if the policy randomises; None in a terminal state."""

    # The rest is for mdpkit's own use. Each default works by asking `action`, and a subclass may know a quicker way.

    def bare(self) -> "Policy":
        """The policy alone, without what else a result holds."""
        return self

    def for_model(self, model: Model | MDP) -> "Policy":
        """The same, fit to act in this model."""
        return self.bare()

    def table_over(self, mdp: MDP) -> "TablePolicy":
        """Its choices in at least those states of a stored model that are not terminal."""
        from mdpkit.policy.table import TablePolicy

        return TablePolicy.of_answers(mdp, self.asked)

    def asked(self, state: Any) -> Any:
        """`action`, with any exception blamed on the state."""
        try:
            return self.action(state)
        except Exception:
            with blaming(f"State {state!r}, in the policy"):
                raise

    def possible_actions(self, state: Any) -> list[Any]:
        choice = self.asked(state)
        with blaming(f"State {state!r}, in the policy"):
            draw(choice, 0.0)  # checks the probabilities
        return [action for action, chance in choice.items() if chance] if isinstance(choice, Mapping) else [choice]

    def in_loop(self, runner: Runner) -> InLoop:
        return runner.own(ask), ((), runner.users(self.action))

    def user_functions(self) -> list[Callable[..., Any]]:
        """The user's code that `in_loop` runs."""
        return [self.action]

    def work_per_decision(self) -> int:
        """In transitions of a stored backup, where it is much more than a look-up."""
        return 0

    def change_times(self) -> list[int]:
        """The times from which it acts differently than before, beginning with 0."""
        return [0]

    def at_time(self, time: int) -> "Policy":
        """The stationary policy that it follows after this many decisions."""
        return self

    def stretches(self, steps: int) -> Iterator[tuple[int, int]]:
        """(first time, end) of each stretch of the first `steps` steps in which it stays the same."""
        return itertools.pairwise([*(time for time in self.change_times() if time < steps), steps])


def ask(state: Any, uniform: float, extra: tuple[Any, ...], function: Any) -> Any:
    return draw(function(state, *extra), uniform)
