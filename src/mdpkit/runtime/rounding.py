"""The rounding error of float64, and a sum that avoids most of it."""

from mdpkit.runtime.jit import exact_anywhere

UNIT = 2.0**-53
"""The largest relative error of one rounding."""


@exact_anywhere
def add_product(total: float, lost: float, x: float, y: float) -> tuple[float, float]:
    """Add x·y to `total`, and what that addition rounds away to `lost` (Knuth's two-sum)."""
    term = x * y
    new = total + term
    kept = new - total
    return new, lost + ((total - (new - kept)) + (term - kept))
