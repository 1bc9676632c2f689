"""The decisions that a policy has made, by the number of the action, in both dialects of the `primitives`.

In plain Python a memo is a dict. In compiled code each of its words holds the top of a state's hash and the number.
Threads share those without a lock, since a word is written whole.
"""

from typing import Any

import numpy as np

from mdpkit.compiler.primitives import compiled_for, hashed, shared
from mdpkit.compiler.runner import PlainRunner, Runner
from mdpkit.runtime.jit import Ints

# Only speed and memory rest on these.
PLAIN_STATES, _WORDS = 2**15, 2**20
_NUMBER_BITS = 8


def empty_memo(runner: Runner) -> Any:
    return {} if isinstance(runner, PlainRunner) else np.zeros(_WORDS, np.int64)


@shared
def _slot_and_tag(memo: Ints, state: Any) -> tuple[int, int]:
    top = hashed(state) >> _NUMBER_BITS
    return top & (len(memo) - 1), top << _NUMBER_BITS


def recall(memo: Any, state: Any) -> Any:
    """The number, or -1."""
    return memo.get(state, -1)


@compiled_for(recall)
def _(memo: Ints, state: Any) -> Any:
    slot, tag = _slot_and_tag(memo, state)
    number = (memo[slot] ^ tag) - 1
    return number if 0 <= number < 2**_NUMBER_BITS - 1 else -1


def remember(memo: Any, state: Any, number: int) -> None:
    if len(memo) >= PLAIN_STATES:
        memo.clear()
    memo[state] = number


@compiled_for(remember)
def _(memo: Ints, state: Any, number: int) -> None:
    if number < 2**_NUMBER_BITS - 1:
        slot, tag = _slot_and_tag(memo, state)
        memo[slot] = tag | (number + 1)
