"""Instances of the Quantitative Verification Benchmark Set, side by side with Storm, on one thread.

Give the folder that holds the files (from https://qcomp.org/benchmarks); those that it lacks are left out. Storm's time
to solve is that of its quicker solver, the default or the sound one. Its time to build is given twice: with only what
the property needs, and with the states' variables and the actions' names, which mdpkit keeps.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import stormpy

import mdpkit as mk

PUBLISHED = [
    ("consensus.4.prism", {"K": 4}, 'R{"steps"}max=? [F "finished"]'),
    ("consensus.4.prism", {"K": 4}, 'Pmax=? [F "finished" & !"agree"]'),
    ("csma.3-2.prism", {}, 'Pmin=? [!"collision_max_backoff" U "all_delivered"]'),
    ("csma.2-6.prism", {}, 'R{"time"}max=? [F "all_delivered"]'),
    ("firewire_dl.prism", {"delay": 3, "deadline": 600}, "Pmin=? [F s=9]"),
    ("wlan.3.prism", {"COL": 0}, 'R{"cost"}max=? [F s1=12 & s2=12]'),
    ("zeroconf.prism", {"N": 20, "K": 4, "reset": False}, "Pmin=? [F l=4 & ip=1]"),
    ("rabin.5.prism", {}, "Pmax=? [F p1=2 | p2=2 | p3=2 | p4=2 | p5=2]"),
    ("pacman.nm", {"MAXSTEPS": 20}, 'Pmin=? [F "Crash"]'),
    ("beb.3-4.jani", {"N": 3}, "LineSeized"),
]
OTHERS = [
    ("consensus.4.prism", {"K": 2}, 'Pmin=? [F "finished" & "all_coins_equal_1"]'),
    ("consensus.4.prism", {"K": 6}, 'R{"steps"}min=? [F "finished"]'),
    ("csma.3-2.prism", {}, 'R{"time"}min=? [F "all_delivered"]'),
    ("csma.2-6.prism", {}, 'Pmax=? [!"collision_max_backoff" U "all_delivered"]'),
    ("firewire_dl.prism", {"delay": 36, "deadline": 200}, "Pmin=? [F s=9]"),
    ("wlan.3.prism", {"COL": 0}, 'R{"time"}min=? [F s1=12 & s2=12]'),
    ("wlan.3.prism", {"COL": 2}, "Pmax=? [F col=COL]"),
    ("zeroconf.prism", {"N": 1000, "K": 2, "reset": False}, "Pmax=? [F l=4 & ip=1]"),
    ("beb.3-4.jani", {"N": 6}, "GaveUp"),
]
_AGREEMENT = 1e-5  # relative, with Storm's sound solver


def timed(run: Callable[[], Any], clock: Callable[[], float], repeats: int) -> tuple[float, Any]:
    times = []
    for _ in range(repeats):
        began = clock()
        result = run()
        times.append(clock() - began)
    return min(times), result


def built(path: Path, constants: dict[str, Any], text: str, *, named: bool) -> tuple[Any, Any]:
    if path.suffix == ".jani":
        program, properties = stormpy.parse_jani_model(path, property_filter=[text])
    else:
        program = stormpy.parse_prism_program(path)
        properties = stormpy.parse_properties(text, program)
    program, properties = stormpy.instantiate_constants(program, constants, properties)
    options = stormpy.BuilderOptions(properties, stormpy.io.SymbolicModelDescription(program))
    options.set_build_state_valuations(named)
    options.set_build_choice_labels(named)
    return stormpy.build_model(program, options=options), properties[0]


def checked(model: Any, stated: Any, *, sound: bool) -> float:
    environment = stormpy.Environment()
    environment.solver().force_soundness = sound
    return float(stormpy.model_checking(model, stated, environment=environment)[model.initial_states[0]])


def race(path: Path, constants: dict[str, Any], text: str, clock: Callable[[], float]) -> tuple[float, float, float]:
    """Prints a row. Returns the speed-up, and the two ratios of loading to building."""
    bare, (model, stated) = timed(partial(built, path, constants, text, named=False), clock, 1)
    named, _ = timed(partial(built, path, constants, text, named=True), clock, 1)
    loading, mdp = timed(partial(mk.load, path, constants=constants, property=text), clock, 1)
    own, value = timed(lambda: mk.solve(mdp, threads=1).start_value, clock, 4)
    default, _ = timed(partial(checked, model, stated, sound=False), clock, 2)
    sound, reference = timed(partial(checked, model, stated, sound=True), clock, 2)
    if not math.isclose(value, reference, rel_tol=_AGREEMENT):
        raise SystemExit(f"{path.name}, {text}: mdpkit gives {value}, and Storm {reference}.")
    theirs = min(default, sound)
    settings = "".join(f" {name}={setting}" for name, setting in constants.items())
    print(
        f"| {path.name}{settings} | {text.split('=?')[0]} | {mdp.n_states:,} | {value:.7g} | {own:.4f} | {theirs:.4f} "
        f"| {theirs / own:.1f}x | {loading:.2f} | {bare:.2f} | {named:.2f} |",
        flush=True,
    )
    return theirs / own, loading / bare, loading / named


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--others", action="store_true", help="other constants and properties of the same files")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a busy machine")
    given = parser.parse_args()
    cases = [(given.folder / name, *rest) for name, *rest in (OTHERS if given.others else PUBLISHED)]
    if not (cases := [case for case in cases if case[0].is_file()]):
        parser.error(f"{given.folder} holds none of the files, such as {PUBLISHED[0][0]}")
    stormpy.developer.set_log_level(stormpy.developer.LogLevel.OFF)
    mk.load(cases[-1][0], constants=cases[-1][1], property=cases[-1][2])  # imports, and compiles
    print("| Model | Property | States | Value | mdpkit (s) | Storm (s) | Speed-up | Loading | Building | With names |")
    speed, bare, named = zip(
        *(race(*case, time.process_time if given.cpu else time.perf_counter) for case in cases), strict=True
    )
    mean = statistics.geometric_mean
    print(f"Speed-up: {mean(speed):.1f}x in geometric mean, and at least {min(speed):.1f}x.")
    print(f"Loading takes {mean(bare):.2f}x Storm's building (at most {max(bare):.2f}x), ", end="")
    print(f"or {mean(named):.2f}x (at most {max(named):.2f}x) where that keeps the names.")


if __name__ == "__main__":
    main()
