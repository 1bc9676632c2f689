"""A forked worker never waits for a thread or a lock that was left in its parent."""

import os

import pytest

from tests.runtime.scripts import output_of

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import multiprocessing, threading, time
import highspy, numba, numpy as np
import mdpkit as mk
from mdpkit.methods import driver
from mdpkit.runtime import threads

threads.SMALLEST_BLOCK = 10  # so that small jobs use helpers,
driver._LONG_WORK = 0  # and wait for them
mdp = mk.gallery.random(200)

def work():
    solution = mk.solve(mdp, threads=3)
    runs = mk.simulate(mdp, solution, 50, 20, start=0, seed=1, threads=3)
    return solution.value.tolist(), mk.solve(mdp, "lp").value.tolist(), runs.returns.tolist()

def forked(job):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(job).get(120)

def users_own_lp(threads):
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("threads", threads)
    highs.addVar(0, 1)
    return highs.run() == highspy.HighsStatus.kOk
"""


def test_a_worker_repeats_its_parents_work_during_and_after_it(tmp_path):
    script = """
expected = work()
print(forked(work) == expected)

def keep_working():
    while not enough.is_set():
        work()

enough = threading.Event()
threading.Thread(target=keep_working).start()
try:
    print(all(forked(work) == expected for _ in range(3)))
finally:
    enough.set()
"""
    assert output_of(PRELUDE + script, tmp_path).split() == ["True", "True"]


def test_the_lp_solver_leaves_no_threads_and_bears_with_the_users_own(tmp_path):
    script = """
expected = work()
print(users_own_lp(threads=4), work() == expected, forked(work) == expected)
"""
    assert output_of(PRELUDE + script, tmp_path).split() == ["True"] * 3


def test_a_fork_while_another_thread_compiles(tmp_path):
    script = """
def slow():
    pass

@numba.extending.overload(slow)
def compile_slowly():
    compiling.set()
    time.sleep(0.5)
    return lambda: 1

def compile_another():
    return numba.njit(lambda: 7)()

compiling = threading.Event()
threading.Thread(target=numba.njit(lambda: slow())).start()
compiling.wait()
print(forked(compile_another))
"""
    assert output_of(PRELUDE + script, tmp_path) == "7"
