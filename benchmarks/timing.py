"""What the benchmarks share."""

import argparse
import time
from collections.abc import Callable


def best_time(run: Callable[[], object], repeats: int = 5) -> float:
    """After a run that compiles."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def run_parts(description: str | None, *parts: Callable[[], None]) -> None:
    """Those named on the command line, or all."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(by_name)}")
    names = parser.parse_args().parts or list(by_name)
    for name in set(names) - set(by_name):
        parser.error(f"no part {name}; choose from {', '.join(by_name)}")
    for name in names:
        by_name[name]()
