"""The decisions that a policy has made, in both dialects of the `primitives`."""

from typing import Any

import numpy as np

from mdpkit.compiler.outcomes import Dynamics
from mdpkit.compiler.primitives import WITH_USERS, compiled_for, hashed, nth
from mdpkit.compiler.runner import PlainRunner, Runner
from mdpkit.runtime.jit import Ints

# Only speed and memory rest on these.
PLAIN_STATES, _WORDS = 2**15, 2**20
_NUMBER_BITS = 8


def empty_memo(runner: Runner) -> Any:
    return {} if isinstance(runner, PlainRunner) else np.zeros(_WORDS, np.int64)


def decided(memo: Any, state: Any, dynamics: Dynamics, choose: Any, given: tuple[Any, ...]) -> Any:
    """The action whose number is `choose(state, dynamics, *given)`, which is seldom asked twice.

    Plain Python keeps the action and not its number, since equal sets may list their members in different orders.
    """
    if state not in memo:
        if len(memo) >= PLAIN_STATES:
            memo.clear()
        memo[state] = nth(dynamics.actions(state, *dynamics.action_args), choose(state, dynamics, *given), None)
    return memo[state]


@compiled_for(decided, options=WITH_USERS)
def _(memo: Ints, state: Any, dynamics: Dynamics, choose: Any, given: tuple[Any, ...]) -> Any:
    """A word holds the top of a state's hash and the number. Threads need no lock, since a word is written whole."""
    top = hashed(state) >> _NUMBER_BITS
    slot, tag = top & (len(memo) - 1), top << _NUMBER_BITS
    number = (memo[slot] ^ tag) - 1
    if not 0 <= number < 2**_NUMBER_BITS - 1:
        number = choose(state, dynamics, *given)
        if number < 2**_NUMBER_BITS - 1:
            memo[slot] = tag | (number + 1)
    return nth(dynamics.actions(state, *dynamics.action_args), number, dynamics.like_action)
