"""What a backup rule provides, and the one kernel that applies any rule."""

from typing import Any, Protocol

from numba.extending import overload

from mdpkit.bellman.vectors import NOTHING_YET, Tally, tallied
from mdpkit.compiler.primitives import shared
from mdpkit.runtime.jit import ONE, Floats, Ints, inlined, kernel, unsigned


class Rule(Protocol):
    """A convex function of a state's Q-factors that rises with each of them, and by c if all rise by c.

    The certificate rests on the last two properties. The convexity makes policy iteration, which is then Newton's
    method, converge from any start. A rule is a NamedTuple of numbers, so that kernels can take it and stay cached.
    """

    def combine(self, q: Floats) -> float:
        """The state's value. Overwrites `q` with its gradient, the policy's probabilities. Numba compiles it.

        At least one Q-factor is finite. That of a forbidden action may be -inf.
        """

    def rounding_scale(self, n_actions: int) -> float:
        """A size s such that `combine` rounds by at most u·(|value| + s), and that the value exceeds the policy's mean
        Q-factor by at most s."""


def combine(rule: Rule, q: Floats) -> float:
    """`rule.combine`, in the form that a kernel can call."""
    return rule.combine(q)


@overload(combine, strict=False)
def _(rule: Any, q: Any) -> Any:
    method = inlined(rule.instance_class.combine)
    return lambda rule, q: method(rule, q)


@shared
def newton_step(rule: Rule, q: Floats, stay: Floats, discount: float, value: float) -> float:
    """The change in one state's `value` that solves its own equation to first order. It never overshoots.

    `stay` has each action's chance of staying in the state. Overwrites `q`, as `combine` does.
    """
    residual = combine(rule, q) - value
    slope = 1.0
    for action in range(len(q)):
        slope -= discount * q[action] * stay[action]
    return residual / slope


@kernel
def apply_rule(
    begin: int, end: int, rule: Rule, first_pair: Ints, terminal_reward: Floats, v: Floats, q: Floats, out: Floats
) -> tuple[Tally, Tally]:
    """out ← each state's value, and q ← each pair's probability. Tallies out - v, and out."""
    change = extent = NOTHING_YET
    for state in range(unsigned(begin), unsigned(end)):
        own, others = first_pair[state], first_pair[state + ONE]
        out[state] = combine(rule, q[own:others]) if own < others else terminal_reward[state]
        change, extent = tallied(change, out[state] - v[state]), tallied(extent, out[state])
    return change, extent
