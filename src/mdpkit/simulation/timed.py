"""Simulations of a model in continuous time, in the user's unit of time."""

import dataclasses
import math
import numbers
from typing import Any

from mdpkit.model.arguments import check_setting
from mdpkit.model.clock import Clock
from mdpkit.model.terms import Sense, payoff_name
from mdpkit.simulation.simulation import Simulation


def counted_in_steps(clock: Clock | None, steps: int | None, duration: Any, warmup: Any) -> tuple[int | None, int]:
    """The length of a run, if it was given, and of its warm-up."""
    if clock is None:
        if duration is not None:
            raise ValueError("duration is for a model in continuous time. Give steps= in its place.")
        return steps, warmup
    check_setting("duration", duration, numbers.Real, math.ulp(0), "a time above 0")
    if duration is not None and (steps is not None or duration == math.inf):
        raise ValueError("Give either steps= or a finite duration=.")
    if not (isinstance(warmup, numbers.Real) and 0 <= float(warmup) < (duration or math.inf)):
        raise ValueError(f"warmup must be a time from 0 up, and shorter than a run; got {warmup!r}.")
    skipped = round(float(warmup) * clock.rate)
    return steps if duration is None else max(round(duration * clock.rate), skipped + 1), skipped


def in_users_time(made: Simulation, clock: Clock, sense: Sense) -> Simulation:
    """With payoffs as the amounts that are really paid, and with the mean time of each step."""
    frame = made.trajectories
    if frame is not None:
        name = "time_" if "time" in frame.columns else "time"
        frame = frame.with_columns(frame[payoff_name(sense)] * clock.amount)
        frame.insert_column(2, (frame["step"] / clock.rate).alias(name))
    return dataclasses.replace(
        made,
        returns=made.returns * clock.amount if clock.averaged else made.returns,
        totals=made.totals * clock.amount,
        marked=made.marked * clock.amount,
        trajectories=frame,
        clock=clock,
    )
