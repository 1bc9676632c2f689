"""Bounds on the optimal value from one backup, rounding included. Every method ends here.

For any v, with d = Tv - v,

    Tv + α/(1-α)·min d  ≤  V^μ  ≤  V*  ≤  Tv + α/(1-α)·max d,

where μ is greedy for v, and 0 joins the min and the max if the process can end. docs/bounds.md derives the allowance
for rounding.
"""

import math
from typing import NamedTuple

from mdpkit.bellman.operator import Backup, Range, Rounding, Vector
from mdpkit.runtime.rounding import UNIT

# Soundness rests on all four.
_INPUT_ROUNDINGS = 3  # the discount and a probability, each from decimal, and a rescaled row's division
_GROWTH_ROUNDINGS = 8  # by which α times a row's sum may be off, beyond the row's own error
_UNDERFLOW = 1e-300  # more than all that can be lost below the normal numbers
_SAFETY = 1 + 2.0**-20  # covers products of two rounding errors


class Certificate(NamedTuple):
    """Tv + offset.low ≤ V^μ ≤ V* ≤ Tv + offset.high, also after those sums are rounded."""

    backup: Backup
    offset: Range
    size: float
    """The scale of a relative tolerance: as a rule, a lower bound on max |V*|."""
    floor: float
    """The error bound that backups like this one can be counted on to reach."""
    spread: float = 0.0
    """Half the widest gap between `bounds`."""
    bounds: tuple[Vector, Vector, Vector] | None = None
    """Where the bounds are not Tv plus an offset: a lower one, an estimate and an upper one."""

    @property
    def error_bound(self) -> float:
        """Of the midpoint."""
        return self.offset.radius + self.spread if self.offset.radius >= 0 else math.inf  # never NaN


def backup_error(rounding: Rounding, discount: float, source_size: float, value_size: float) -> float:
    """The most that a computed entry of Tv can be off, given max |v| and max |Tv|."""
    future = discount * source_size
    if rounding.rule_scale:  # the rule rounds the value once more, and mixes in actions that fall short of it
        value_size = 2 * (value_size + rounding.rule_scale)
    reward = min(rounding.largest_reward, value_size + future)  # a huge penalty on an action never taken costs nothing
    error = (
        ((rounding.depth + 1 + _INPUT_ROUNDINGS) * UNIT + rounding.mass) * future
        + (rounding.reward_depth * UNIT + rounding.mass) * (reward + rounding.cancelled_reward)
        + UNIT * value_size
        + rounding.earlier
    )
    return error * _SAFETY + _UNDERFLOW * (source_size + value_size > 0)


def error_after(error: float, rounding: Rounding, discount: float, source_size: float, value_size: float) -> float:
    """That of Tv, given that of v."""
    growth = discount * (1 + rounding.mass + _GROWTH_ROUNDINGS * UNIT)
    return growth * error + backup_error(rounding, discount, source_size, value_size)


def grown_error(error: float, backup: Backup, discount: float) -> float:
    size = backup.extent.largest
    return error_after(error, backup.rounding, discount, size + backup.change.largest, size)


def certify(backup: Backup, discount: float, has_terminals: bool) -> Certificate:
    change, extent, rounding = backup.change, backup.extent, backup.rounding
    error = backup_error(rounding, discount, extent.largest + change.largest, extent.largest)
    low, high = change.low - error - UNIT * change.largest, change.high + error + UNIT * change.largest
    if has_terminals:
        low, high = min(low, 0.0), max(high, 0.0)

    # A constant in v comes back times α·(a row's sum), which is known only to within this.
    doubt = discount * (rounding.mass + _INPUT_ROUNDINGS * UNIT)
    least = (discount - doubt) / (1 - discount + doubt)
    most = (discount + doubt) / (1 - discount - doubt) if doubt < 1 - discount else math.inf
    low, high = min(low * least, low * most) - error, max(high * least, high * most) + error
    pad = UNIT * (2 * extent.largest + 10 * max(-low, high))  # for the lines above, and for adding offsets to Tv
    offset = Range(low - pad, high + pad)

    size = max(0.0, extent.high + offset.low, -(extent.low + offset.high))
    # Twice what a change of exactly 0 would be certified to: the other half is for the noise in the change itself.
    floor = 2 * ((backup_error(rounding, discount, size, size) + _UNDERFLOW) / (1 - discount) + 2 * UNIT * size)
    return Certificate(backup, offset, size, floor)
