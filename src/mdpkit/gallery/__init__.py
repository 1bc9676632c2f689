"""Worked models, to solve, to time, and to read as examples of `Model`."""

from mdpkit.gallery.games import tetris, tetris_features
from mdpkit.gallery.households import household, savings
from mdpkit.gallery.inventory import lost_sales, perishable
from mdpkit.gallery.navigation import location, maze
from mdpkit.gallery.queues import last_buffer_first, longest_queue_first, network, queue
from mdpkit.gallery.replacement import automobile, bus, bus_features, forest, parts
from mdpkit.gallery.unstructured import random

MODELS = {
    build.__name__: build
    for build in (
        queue,
        network,
        location,
        automobile,
        bus,
        perishable,
        lost_sales,
        savings,
        household,
        parts,
        maze,
        forest,
        random,
        tetris,
    )
}
POLICIES = {policy.__name__: policy for policy in (longest_queue_first, last_buffer_first)}
FEATURES = {tetris_features.__name__: tetris_features}

__all__ = [
    "FEATURES",
    "MODELS",
    "POLICIES",
    "automobile",
    "bus",
    "bus_features",
    "forest",
    "household",
    "last_buffer_first",
    "location",
    "longest_queue_first",
    "lost_sales",
    "maze",
    "network",
    "parts",
    "perishable",
    "queue",
    "random",
    "savings",
    "tetris",
    "tetris_features",
]
__dir__ = __all__.copy  # so that tab completion offers nothing else
