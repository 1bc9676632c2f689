"""Small lists of models, and the one model over (time, state) that each stands for, in exact fractions."""

import dataclasses
from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

import mdpkit as mk
from tests.oracle import Small


@dataclasses.dataclass
class Period:
    states: list
    rows: dict
    """{(state, action): (payoff, {next state: probability})}"""
    terminal: dict
    discount: Fraction


@dataclasses.dataclass
class SmallList:
    periods: list
    sign: int
    repeat: bool

    @property
    def start(self):
        return self.periods[0].states[0]

    def listed(self, time):
        """A stored model must also list the states that it leads to."""
        period = self.periods[time]
        return list(dict.fromkeys([*period.states, *(s for _, row in period.rows.values() for s in row)]))

    def stored(self, time):
        period, states = self.periods[time], self.listed(time)
        P = np.array([[float(row.get(s, 0)) for s in states] for _, row in period.rows.values()])
        return mk.from_pairs(
            np.array([states.index(state) for state, _ in period.rows], int),
            np.array([action for _, action in period.rows], int),
            P.reshape(-1, len(states)),
            **{"rewards" if self.sign > 0 else "costs": [float(payoff) for payoff, _ in period.rows.values()]},
            discount=float(period.discount),
            states=states,
            terminal=dict.fromkeys(states[len(period.states) :], 0) | self._ends(time),
            start={period.states[0]: 1},
        )

    def functional(self, time):
        """On a grid of its own, which its next states may be off."""
        period = self.periods[time]
        return mk.Model(
            lambda state: [action for own, action in period.rows if own == state],
            lambda *pair: [(float(p), s, float(period.rows[pair][0])) for s, p in period.rows[pair][1].items()],
            discount=float(period.discount),
            sense="max" if self.sign > 0 else "min",
            grid=range(min(period.states), max(period.states) + 1),
            terminal=self._ends(time),
            start=period.states[0],
        )

    def _ends(self, time):
        return {state: float(worth) for state, worth in self.periods[time].terminal.items()}

    def build(self, form):
        forms = {"stored": [self.stored], "functions": [self.functional], "mixed": [self.functional, self.stored]}[form]
        return [forms[time % len(forms)](time) for time in range(len(self.periods))]

    def flattened(self, final=lambda _: 0):
        """The model, whose rows are scaled by the discounts, and its states."""
        count, last = len(self.periods), self.periods[-1]
        states = [(time, state) for time, period in enumerate(self.periods) for state in period.states]
        terminal = {
            (time, s): worth for time, period in enumerate(self.periods) for s, worth in period.terminal.items()
        }
        if not self.repeat:
            states += [(count, state) for state in self.listed(count - 1)]
            terminal |= {(count, s): last.terminal.get(s, Fraction(final(s))) for s in self.listed(count - 1)}
        rows = {}
        for time, period in enumerate(self.periods):
            after = (time + 1) % count if self.repeat else time + 1
            for (state, action), (payoff, row) in period.rows.items():
                scaled = [period.discount * row.get(s, 0) * (t == after) for t, s in states]
                rows[states.index((time, state)), action] = payoff, scaled
        ends = {states.index(state): Fraction(worth) for state, worth in terminal.items()}
        return Small(rows, ends, len(states), Fraction(1), self.sign), states


@st.composite
def small_lists(draw, repeat, discounts=("0", "0.5", "0.9", "0.999", "1"), endless=False):
    """Their times differ in their states and the order of those, in their actions, and in which states are terminal."""
    count = draw(st.integers(1, 4))
    ranges = st.builds(lambda low, size: list(range(low, low + size)), st.integers(0, 1), st.integers(1, 3))
    spaces = draw(st.lists(ranges, min_size=count, max_size=count) | ranges.map(lambda own: [own] * count))
    scale = Fraction(10) ** draw(st.integers(-6, 6))
    payoffs = st.integers(-10, 10).map(lambda tenths: scale * tenths / 10)
    periods = []
    for time, space in enumerate(spaces):
        ahead = spaces[(time + 1) % count if repeat else min(time + 1, count - 1)]
        ends = st.dictionaries(st.sampled_from(space), payoffs.map(float).map(Fraction), max_size=1)
        terminal, rows = {} if endless else draw(st.just({}) | ends), {}
        for state in (state for state in space if state not in terminal):
            for action in draw(st.lists(st.integers(0, 2), min_size=1, unique=True)):
                weights = draw(st.dictionaries(st.sampled_from(ahead), st.integers(1, 7), min_size=1))
                rows[state, action] = draw(payoffs), {s: Fraction(w, sum(weights.values())) for s, w in weights.items()}
        allowed = [own for own in discounts if own != "1" or time or not repeat] or ["1"]
        periods.append(Period(draw(st.permutations(space)), rows, terminal, Fraction(draw(st.sampled_from(allowed)))))
    return SmallList(periods, draw(st.sampled_from([1, -1])), repeat)
