"""Features for the four-queue network that can tell when a server is about to run out of work."""

import numpy as np

import mdpkit as mk


def near_empty(jobs):
    """For each queue, a linear function of the state that halves with each job in that queue."""
    out = np.empty(20)
    for queue in range(4):
        closeness = 0.5 ** jobs[queue]
        for other in range(4):
            out[5 * queue + other] = closeness * jobs[other]
        out[5 * queue + 4] = closeness
    return out


features = mk.features.polynomial(2) + near_empty
