"""Linear programming."""

from collections.abc import Iterator

import numpy as np

from mdpkit.bellman.capabilities import Capability
from mdpkit.bellman.operator import Backup, Operator, Vector
from mdpkit.methods.goal import Goal
from mdpkit.methods.method import Method
from mdpkit.methods.policy import policy_iteration


def linear_programming(operator: Operator, v: Vector, goal: Goal) -> Iterator[Backup]:
    """The simplex method finds the values, and policy iteration removes what its tolerances leave."""
    from mdpkit.methods.occupancy_program import OccupancyProgram  # HiGHS and SciPy are slow to import

    mdp = operator.whole_model()
    lp = OccupancyProgram(mdp, np.full(mdp.n_states, 1 / mdp.n_states))
    if mdp.n_pairs and lp.program.run(goal.expired) == "optimal":
        occupancy, values, _ = lp.solution()
        v = operator.vector(values)
        if mdp.start is None:
            operator.notes.occupancy = occupancy
        else:
            lp.reweigh(mdp.start)
            operator.notes.occupancy = lp.solution()[0] if lp.program.run(goal.expired) == "optimal" else None
    yield from policy_iteration(operator, v, goal)


METHOD = Method(
    linear_programming,
    frozenset({Capability.CONTRACTION, Capability.MAXIMUM, Capability.STORED_ROWS, Capability.WHOLE_MODEL}),
)
