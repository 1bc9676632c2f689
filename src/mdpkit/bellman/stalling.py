"""Count how long an iteration has gone without progress."""

import dataclasses
import math


@dataclasses.dataclass
class Stall:
    factor: float
    """By which an error must beat the record to count as progress."""
    record: float = math.inf
    waited: int = 0

    def update(self, error: float) -> int:
        """Take in the latest error. Returns the number of those in a row that were no progress."""
        if error < self.record / self.factor:
            self.record, self.waited = error, 0
        else:
            self.waited += 1
        return self.waited
