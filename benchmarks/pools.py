"""What the pool of memory, the packing of kernels and the spinning threads each save, beside plainer means."""

import contextlib
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import mdpkit as mk
from benchmarks.models import SUITE, stored
from benchmarks.timing import best_time
from mdpkit.runtime import helpers, memory, threads

_EXECUTOR = ThreadPoolExecutor()


def by_executor(function, calls):
    others = [_EXECUTOR.submit(function, *call) for call in calls[1:]]
    return [function(*calls[0]), *(other.result() for other in others)]


def unpackable(kernel, arguments):
    return None


def without_packing() -> contextlib.AbstractContextManager:
    return mock.patch.object(threads, "packer_for", unpackable)


def without_spinning() -> contextlib.ExitStack:
    stack, original = contextlib.ExitStack(), helpers.side_by_side
    stack.enter_context(without_packing())
    for name, module in list(sys.modules.items()):
        if name.startswith("mdpkit.") and vars(module).get("side_by_side") is original:
            stack.enter_context(mock.patch.object(module, "side_by_side", by_executor))
    return stack


def main() -> None:
    variants = {
        "as shipped": contextlib.nullcontext,
        "no memory pool": lambda: mock.patch.object(memory, "_SMALLEST_KEPT", math.inf),
        "no packing": without_packing,
        "no spinning": without_spinning,
    }
    for name, build in SUITE.items():
        model, times = build(), {}
        for variant, context in variants.items():
            with context():
                times[variant] = best_time(lambda model=model: mk.solve(stored(model)), 9)
        print(f"{name:11}", *(f"{variant} {seconds / times['as shipped']:.2f}" for variant, seconds in times.items()))


if __name__ == "__main__":
    main()
