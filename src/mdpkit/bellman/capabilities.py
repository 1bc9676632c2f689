"""What a method or a criterion may need, and a criterion, a rule or a storage may lack."""

import enum
from typing import NamedTuple


class Capability(enum.Enum):
    ENDLESS = "a problem without a last step"
    CONTRACTION = "a discounted sum without a last step"
    MAXIMUM = "the plain maximum over actions"
    CPU = "the CPU"
    STORED_ROWS = "transitions stored in main memory"
    GRAPH_SEARCH = "the transitions in this machine's main memory"
    WHOLE_MODEL = "the whole model in one process"


class Limits(NamedTuple):
    """What one part of a problem lacks, with words for the refusal."""

    name: str
    lacks: frozenset[Capability] = frozenset()
    remedy: str = ""

    def missing(self, needs: frozenset[Capability]) -> Capability | None:
        return next((capability for capability in Capability if capability in needs & self.lacks), None)
