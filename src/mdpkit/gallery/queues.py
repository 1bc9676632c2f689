"""Controlled queues."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from mdpkit.model.functions import Model


class Queue(NamedTuple):
    size: int
    arrival: float
    rates: tuple[float, ...]


def queue(
    size: int = 1000, arrival: float = 0.2, rates: tuple[float, ...] = (0.2, 0.4, 0.6, 0.8), discount: float = 0.999
) -> Model:
    """One queue with a choice of service rates, from the paper on the linearly relaxed ALP.

    The state is the number of jobs, and the action the position of a rate in `rates`.

    Args:
        size: The number of states; the queue holds one job fewer.
        arrival: The chance of an arrival in a step.
        rates: The chance of a service in a step, for each action.
        discount: For each step.

    Example:
        >>> mk.tabulate(mk.gallery.queue(size=10)).n_states
        10
    """

    def actions(jobs: int, p: Queue) -> range:
        return range(len(p.rates))

    def transitions(jobs: int, action: int, p: Queue) -> Iterator[tuple[float, int, float]]:
        rate = p.rates[action]
        holding = ((jobs + 1) / p.size) ** 2 if jobs else 1 / p.size
        reward = -(holding + rate**3)
        yield rate, max(jobs - 1, 0), reward
        yield max(1 - rate - p.arrival, 0.0), jobs, reward
        yield p.arrival, min(jobs + 1, p.size - 1), reward

    params = Queue(size, arrival, tuple(map(float, rates)))
    return Model(actions, transitions, start=0, grid=size, fields=["jobs"], params=params, discount=discount)


Jobs = tuple[int, int, int, int]


class Network(NamedTuple):
    buffer: int
    arrival: float
    service: tuple[float, ...]


def network(
    buffer: int | None = 17,
    arrival: float = 0.08,
    service: tuple[float, ...] = (0.12, 0.12, 0.28, 0.28),
    discount: float = 0.99,
) -> Model:
    """Four queues and two servers (de Farias and Van Roy, 2003); unbounded with buffer=None.

    Jobs go from queue 1 to 2, or from 3 to 4. The action names the queue that each server works on: 1 or 4, and 2 or 3.
    No server idles while it has work. The cost is the number of jobs, and a job that meets a full buffer is lost.

    Args:
        buffer: The most jobs in each queue, or None for no limit.
        arrival: The chance of an arrival in a step, at each of queues 1 and 3.
        service: For each queue, the chance that a job is finished in a step of work on it.
        discount: For each step.

    Example:
        >>> mk.tabulate(mk.gallery.network(buffer=1)).n_states
        16
    """

    def actions(jobs: Jobs, p: Network) -> Iterator[tuple[int, int]]:
        for first in (1, 4):
            for second in (2, 3):
                if _may_serve(jobs, first) and _may_serve(jobs, second):
                    yield first, second

    def transitions(jobs: Jobs, served: tuple[int, int], p: Network) -> Iterator[tuple[float, Jobs, int]]:
        a, b, c, d = jobs
        cost, first, second = a + b + c + d, p.service[served[0] - 1], p.service[served[1] - 1]
        yield p.arrival, (min(a + 1, p.buffer), b, c, d), cost
        yield p.arrival, (a, b, min(c + 1, p.buffer), d), cost
        yield first, _after_service(jobs, served[0], p.buffer), cost
        yield second, _after_service(jobs, served[1], p.buffer), cost
        yield 1 - 2 * p.arrival - first - second, jobs, cost

    return Model(
        actions,
        transitions,
        start=(0, 0, 0, 0),
        grid=None if buffer is None else (buffer + 1,) * 4,
        fields=["queue1", "queue2", "queue3", "queue4"],
        params=Network(sys.maxsize if buffer is None else buffer, arrival, tuple(map(float, service))),
        discount=discount,
        sense="min",
    )


def _may_serve(jobs: Jobs, queue: int) -> bool:
    """With both of its queues empty, a server waits at the lower one."""
    return jobs[queue - 1] > 0 or (jobs[4 - queue] == 0 and queue < 3)


def _after_service(jobs: Jobs, queue: int, buffer: int) -> Jobs:
    a, b, c, d = jobs
    if queue == 1 and a:
        return a - 1, min(b + 1, buffer), c, d
    if queue == 3 and c:
        return a, b, c - 1, min(d + 1, buffer)
    return a, b - (queue == 2 and b > 0), c, d - (queue == 4 and d > 0)


def longest_queue_first(jobs: Jobs) -> tuple[int, int]:
    """A policy for `network`: each server works on the longer of its two queues.

    Args:
        jobs: The lengths of the four queues.

    Example:
        >>> mk.gallery.longest_queue_first((5, 0, 2, 1))
        (1, 3)
    """
    return 1 if jobs[0] >= jobs[3] else 4, 2 if jobs[1] >= jobs[2] else 3


def last_buffer_first(jobs: Jobs) -> tuple[int, int]:
    """A policy for `network`: serve the jobs that are about to leave.

    Args:
        jobs: The lengths of the four queues.

    Example:
        >>> mk.gallery.last_buffer_first((5, 0, 2, 1))
        (4, 3)
    """
    return 4 if jobs[3] else 1, 3 if jobs[2] and not jobs[1] else 2
