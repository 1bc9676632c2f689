"""Bounds on each state's value, found component by component so that a state's successors come first.

A state on no cycle takes one backup of its successors' bounds. A component with cycles is solved with a bonus for the
upper bound u and a charge for the lower bound l, each twice the rounding error of that state's own backup. It is
finished when a whole sweep finds Tu < u and T_μ l > l, which proves l ≤ V^μ ≤ V* ≤ u. All errors are relative to the
terms that are summed, so where payoffs have one sign even the smallest values keep their digits.
"""

import math
from typing import NamedTuple

import numpy as np

from mdpkit.model.mdp import MDP
from mdpkit.model.rows import entries_of
from mdpkit.model.strong import UNLIMITED, Decomposition, Search, decomposed, search
from mdpkit.model.terms import signed
from mdpkit.runtime.hardware import prefetch, short_loop
from mdpkit.runtime.jit import ONE, Floats, Ints, as_unsigned, inlined, kernel, signed_int, unsigned
from mdpkit.runtime.memory import empty
from mdpkit.runtime.rounding import UNIT

# Soundness rests on these. docs/bounds.md gives the formula.
_ROUNDINGS, _ROUNDINGS_PER_ENTRY, _ROUNDINGS_PER_EXTRA = 14, 2, 4
_REWARD_WEIGHT = 3  # a reward passes through up to this many times as many
_UNDERFLOW = 1e-300  # more than all that can be lost below the normal numbers
_TINY = 1e-140  # no product of two larger numbers underflows
_ROUNDINGS_PER_STEP = 16  # by which one operation of an elimination can move the values, relative to each

# These decide what to try and when to give up, and never what is claimed.
_QUANTUM = 500_000  # states to sweep before returning to Python
_FIRST_SWEEPS, _SWEEPS_PER_POLICY = 2, 2  # before the first elimination, and between two
_MOST_SWEEPS = 200
_LATE, _RUNAWAY = 16, 0.1  # sweeps after which bounds that differ by this share of the values will not close again
_TIGHTEST, _LOOSEST = 0.25, 4  # rounding errors by which an inequality is made to hold, and may hold and stay
_NEARLY, _QUICKLY = 1e3, 0.7  # a move in rounding errors, and its share of the last, below which sweeps will finish
_AHEAD = 6  # states between two stages of prefetching
_PATIENCE = 8  # sweeps in which, without elimination, the largest move must fall to...
_PROGRESS = 0.25  # this share
_WORK_PER_ENTRY, _LEAST_WORK = 30, 1_000_000  # the operations that one elimination may take
_FILL_PER_STATE, _LEAST_FILL = 16, 2**17
_LEAST_LEAK = 1e-30  # stands in for the chance of leaving a set that the policy never leaves
_WIDE, _LARGE = 8, 5000  # entries a state, and states: a component with more of both is left to Krylov methods
_LEAST_STATES, _SMALL = 2000, 500  # of a discounted model that is solved by components, and of its largest one
FEW_CYCLIC = 8  # a model is nearly acyclic if at most one state in this many is on a cycle

_PROPER, _IMPROPER, _TOO_DENSE, _HOPELESS = range(4)  # how an elimination ended


class Arrays(NamedTuple):
    """What a backup reads."""

    first_pair: Ints
    first: Ints
    successor: Ints
    probability: Floats
    reward: Floats
    worth: Floats
    discount: float
    rounding: float
    """The relative error of a backup, besides what each entry adds."""
    cancelled: float
    idling: float
    """The value of staying in one state for ever, for nothing."""


class Factors(NamedTuple):
    """Room for an elimination. Rows go by a state's place in its component."""

    place: Ints
    link: Ints
    """The next column of the row in hand, in rising order. The last entry is the list's head, and its end."""
    weight: Floats
    sums: Floats
    """Of each row: the two right-hand sides, and the chance of leaving the component."""
    first: Ints
    column: Ints
    entry: Floats
    least: Floats
    """The least multiplier so far, in an array of one."""


def relative_rounding(mdp: MDP) -> float:
    """The most that any backup can be off, as a share of the sum of its terms' sizes."""
    return _REWARD_WEIGHT * (_rounding(mdp) + _ROUNDINGS_PER_ENTRY * mdp.row_survey.longest * UNIT)


def _rounding(mdp: MDP) -> float:
    return float((_ROUNDINGS + _ROUNDINGS_PER_EXTRA * mdp.extra_roundings) * UNIT + mdp.row_survey.mass_error)


def largest_component(mdp: MDP) -> int:
    """The size from which a component shows that this model is better solved as a whole."""
    return _LARGE if mdp.n_transitions > _WIDE * mdp.n_states else UNLIMITED


def small_components(mdp: MDP) -> Decomposition | None:
    """If this model is large, and falls into pieces that make it so much easier that a discount is no substitute."""
    if mdp.n_states < _LEAST_STATES:
        return None
    parts = decomposed(mdp, largest=min(_SMALL, mdp.n_states // FEW_CYCLIC))
    wide = mdp.n_transitions > _WIDE * mdp.n_states
    return None if parts is None or (wide and parts.sizes.sum() > mdp.n_states // FEW_CYCLIC) else parts


class Topological:
    """Fills in `bounds`, which has a low and a high column, and `choice`, for the states of a decomposition."""

    def __init__(self, mdp: MDP, parts: Decomposition, bounds: Floats, choice: Ints) -> None:
        must_end = mdp.must_end and mdp.discount == 1
        idling = signed(math.inf, mdp.sense) if must_end else 0.0
        first, successor, probability = mdp.rows
        arrays = as_unsigned(mdp.first_pair), first, successor, probability, mdp.reward, mdp.terminal_reward
        self._model = Arrays(*arrays, float(mdp.discount), _rounding(mdp), float(mdp.cancelled_reward), idling)
        self._parts, self._results = parts, (bounds, choice, empty(mdp.n_states if len(parts.spans) else 0))
        self._at = np.zeros(5)
        """How far it is: in the order and in the spans; then the sweeps, outcome and move of the component in hand."""
        if len(parts.spans):
            n, kind, size = mdp.n_states, mdp.rows.first.dtype, int(parts.sizes.max()) + 1
            self._chain = Search.of(empty(n, kind), empty(n, kind), mdp.rows.successor, parts.rank)
            fill = _FILL_PER_STATE * size + _LEAST_FILL
            rows = empty(size, np.uint32), empty(size), empty((size, 3)), empty(size, np.int64)
            self._factors = Factors(empty(n, np.uint32), *rows, np.empty(fill, np.uint32), np.empty(fill), np.ones(1))

    @property
    def finished(self) -> int:
        """How many states of the order have their bounds."""
        return int(self._at[0])

    def advance(self) -> bool:
        """Work for a short while. Returns whether more can be done without help."""
        order, spans, _ = self._parts
        if len(spans):
            return _advance(self._model, order, spans, *self._results, self._chain, self._factors, self._at)
        states = order[self.finished : self.finished + _QUANTUM]
        finite = _sweep(self._model, states, False, *self._results) == 0
        self._at[0] += len(states) if finite else 0
        return finite

    def eliminate(self, rounding: float) -> bool:
        """All at once, for a model without choices whose payoffs have one sign. Returns whether that proves bounds.

        Each value is a ratio of two sums of products with one factor from each row (the matrix-tree theorem). So a
        relative error in a row, such as its `rounding`, moves it by at most twice as much, however long the runs are.
        """
        order, spans, _ = self._parts
        bounds, choice, charge = self._results
        first, factors, done = self._model.first, self._factors, 0
        for begin, end in spans.tolist():
            _sweep(self._model, order[done:begin], False, *self._results)
            states, done = order[begin:end], end
            pairs = self._model.first_pair[states].astype(np.int64)
            entries = entries_of(first, pairs)[0]
            bounds[states], choice[states] = 0, 0
            given = self._model.probability[entries], self._model.reward[pairs], bounds[self._model.successor[entries]]
            if _evaluate(self._model, states, bounds, choice, charge, False, self._chain, factors) != _PROPER:
                return False
            made = factors.entry[: factors.first[len(states)]], factors.sums[: len(states)], factors.least
            sizes = np.abs(np.concatenate([array.ravel() for array in (*given, *made, bounds[states])]))
            if not ((sizes == 0) | ((sizes > _TINY) & (sizes < 1 / _TINY))).all():
                return False
            steps = min(_LEAST_WORK + _WORK_PER_ENTRY * len(entries), len(states) * (len(states) ** 2 + len(entries)))
            share = math.expm1(_ROUNDINGS_PER_STEP * UNIT * (steps + len(entries)) + 2 * len(states) * rounding)
            bounds[states] += np.abs(bounds[states]) * (-share, share)
        return _sweep(self._model, order[done:], False, *self._results) == 0

    def skip(self) -> tuple[Ints, int]:
        """Pass over the states that need help. Returns them, and how many components with cycles come after."""
        order, spans, _ = self._parts
        begin, span = self.finished, int(self._at[1])
        end = int(spans[span, 1]) if span < len(spans) and spans[span, 0] == begin else len(order)
        self._at[:] = end, span + 1, 0, 0, 0
        return order[begin:end], max(len(spans) - span - 1, 0)


@kernel
def _advance(
    model: Arrays,
    order: Ints,
    spans: Ints,
    bounds: Floats,
    choice: Ints,
    charge: Floats,
    chain: Search,
    factors: Factors,
    at: Floats,
) -> bool:
    """Policy iteration in each component, for as long as elimination is cheap, and then sweeps while they gain fast."""
    begin, span, sweeps, outcome, record = int(at[0]), int(at[1]), int(at[2]), int(at[3]), at[4]
    work, going, move, last_move = 0, True, math.inf, math.inf
    while going and begin < len(order) and work < _QUANTUM:
        end = signed_int(spans[span, 0]) if span < len(spans) else len(order)
        cyclic = begin == end
        end = signed_int(spans[span, 1]) if cyclic else min(end, begin + _QUANTUM)
        states = order[begin:end]
        work += len(states)
        if cyclic and sweeps == 0:
            entries = 0
            for state in states:
                bounds[state, 0] = bounds[state, 1] = 0.0
                choice[state] = 0
                entries += signed_int(model.first[model.first_pair[state + ONE]] - model.first[model.first_pair[state]])
            outcome = _HOPELESS if len(states) > _LARGE and entries > _WIDE * len(states) else _PROPER
            record = math.inf
        elif cyclic and outcome < _TOO_DENSE and sweeps >= _FIRST_SWEEPS and sweeps % _SWEEPS_PER_POLICY == 0:
            finishing = move < min(_NEARLY, _QUICKLY * last_move) or (move < _LOOSEST and sweeps % _PATIENCE > 0)
            if not finishing:
                # The charges are in proportion to the last values, which mean nothing if that policy never ended.
                outcome = _evaluate(model, states, bounds, choice, charge, outcome == _PROPER, chain, factors)
                if sweeps >= _LATE and outcome == _PROPER and _bonus_ran_away(bounds, states):
                    outcome = _HOPELESS
        last_move = move
        move = math.inf if cyclic and outcome == _HOPELESS else _sweep(model, states, cyclic, bounds, choice, charge)
        sweeps += 1
        going = move < math.inf and (move == 0 or sweeps < _MOST_SWEEPS)
        if move == 0:
            begin, span, sweeps = end, span + cyclic, 0
        elif sweeps % _PATIENCE == 0 and outcome == _TOO_DENSE:
            going &= move < _PROGRESS * record
            record = move
    at[0], at[1], at[2], at[3], at[4] = begin, span, sweeps, outcome, record
    return going


@inlined
def _bonus_ran_away(bounds: Floats, states: Ints) -> bool:
    """As it does where a policy can put off the end for ages at almost no loss."""
    gap = size = 0.0
    for state in states:
        low, high = bounds[state, 0], bounds[state, 1]
        gap, size = max(gap, high - low), max(size, -low, high)
    return gap > _RUNAWAY * size


@kernel
def _sweep(model: Arrays, states: Ints, cyclic: bool, bounds: Floats, choice: Ints, charge: Floats) -> float:
    """Back up both bounds in place, with self-loops divided out. Returns inf if a value may be infinite.

    In a `cyclic` component a state stays as it is if its inequalities hold and are tight. The result is then the
    largest move, in multiples of that state's rounding error, and 0 is a proof.
    """
    first_pair, first, successor, probability, reward, worth, discount, rounding, cancelled, idling = model
    move, doubtful = 0.0, False
    for i in range(len(states)):
        if i + 3 * _AHEAD < len(states):  # in stages, since each address is read from the one before
            prefetch(first_pair, states[unsigned(i + 3 * _AHEAD)])
            prefetch(bounds[states[unsigned(i + 3 * _AHEAD)]], 0)
            prefetch(first, first_pair[states[unsigned(i + 2 * _AHEAD)]])
            prefetch(reward, first_pair[states[unsigned(i + 2 * _AHEAD)]])
            prefetch(successor, first[first_pair[states[unsigned(i + _AHEAD)]]])
            prefetch(probability, first[first_pair[states[unsigned(i + _AHEAD)]]])
        state = states[unsigned(i)]
        own, others = first_pair[state], first_pair[state + ONE]
        if own == others:
            bounds[state, 0] = bounds[state, 1] = worth[state]
            choice[state] = -1
            continue
        held, chosen = own + unsigned(choice[state] if cyclic else 0), own
        best = low = high = -math.inf
        margin = leak = 0.0
        for pair in range(own, others):
            leave = below = above = size = 0.0
            least, most = math.inf, -math.inf
            for k in range(first[pair], first[pair + ONE]):
                short_loop()
                target, p = successor[k], probability[k]
                if target != state and p > 0:
                    x, y = bounds[target, 0], bounds[target, 1]
                    leave, below, above, size = leave + p, below + p * x, above + p * y, size + p * max(-x, y)
                    least, most = min(least, x), max(most, y)
            if least == -math.inf:
                continue
            r, out = reward[pair], (1 - discount) + discount * leave
            if out == 0:
                q_low = q_high = idling if r == 0 else r * math.inf
                error = 0.0
            else:
                scale = 1 / out
                relative = rounding + _ROUNDINGS_PER_ENTRY * UNIT * (first[pair + ONE] - first[pair])
                relative *= 1 if discount == 1 else 1 + 2 * scale
                error = relative * (size + _REWARD_WEIGHT * (abs(r) + cancelled))
                error = (error + (_UNDERFLOW if r != 0 or least < 0 or most > 0 else 0.0)) * scale
                q_low, q_high = (r + discount * below) * scale - error, (r + discount * above) * scale + error
                if not cyclic:  # a mean lies between its terms, which keeps a certainty exact
                    if r >= cancelled:
                        q_low = max(q_low, least if discount == 1 else min(least, 0.0))
                    if r <= -cancelled:
                        q_high = min(q_high, most if discount == 1 else max(most, 0.0))
            high = max(high, q_high)
            merit = q_high + (error / 2 if pair == held else 0.0) if cyclic else q_low  # ties keep the policy still
            if merit > best:
                best, low, margin, leak, chosen = merit, q_low, error, out, pair
        if not high - low < math.inf:
            return math.inf
        choice[state] = chosen - own
        if not cyclic:
            bounds[state, 0], bounds[state, 1] = low, high
            continue
        charge[state] = 2 * margin * leak
        doubtful |= idling != 0 and low == 0 == high  # it may be on a cycle that pays nothing, and so be infinite
        under, over = low - bounds[state, 0], bounds[state, 1] - high
        if not (0 <= under <= _LOOSEST * margin and 0 <= over <= _LOOSEST * margin):
            # Each moves no further than it must, so that the others' inequalities can absorb a small change.
            bounds[state, 0] = low - min(max(under, _TIGHTEST * margin), _LOOSEST / 2 * margin)
            bounds[state, 1] = high + min(max(over, _TIGHTEST * margin), _LOOSEST / 2 * margin)
            move = max(move, 1 + min(max(abs(under), abs(over)) / (margin + _UNDERFLOW), 1 / UNIT))
    return math.inf if doubtful and move == 0 else move


@kernel
def _evaluate(
    model: Arrays,
    states: Ints,
    bounds: Floats,
    choice: Ints,
    charge: Floats,
    charged: bool,
    chain: Search,
    factors: Factors,
) -> int:
    """Solve for the policy's values, with the charge and with the bonus, in each of its chain's own components.

    Pivots are sums of what leaves a state (Grassmann, Taksar and Heyman, 1985), so no digits cancel.
    """
    first_pair, first, successor, probability, reward, _, discount, _, _, _ = model
    place, link, weight, sums, first_entry, column, entry, least = factors
    rank, head = chain.rank, unsigned(len(link) - 1)
    work = _LEAST_WORK
    for state in states:
        pair = first_pair[state] + unsigned(choice[state])
        chain.begin[state], chain.end[state], rank[state] = first[pair], first[pair + ONE], 0
        work += _WORK_PER_ENTRY * signed_int(first[pair + ONE] - first[pair])
    cyclic = search(chain, states, signed_int(UNLIMITED), signed_int(UNLIMITED))[1]
    outcome, begin, span = _PROPER, 0, 0
    while begin < len(states):
        several = span < cyclic and chain.spans[span, 0] == begin
        members = chain.order[begin : signed_int(chain.spans[span, 1]) if several else begin + 1]
        begin, span = begin + len(members), span + several
        for i in range(unsigned(len(members))):
            place[members[i]] = i
        fill = first_entry[0] = 0
        for i in range(unsigned(len(members))):
            state = members[i]
            r, extra = reward[first_pair[state] + unsigned(choice[state])], charge[state] if charged else 0.0
            low, high, leak = r - extra, r + extra, 1 - discount
            link[head] = head
            for k in range(chain.begin[state], chain.end[state]):
                target, p = successor[k], discount * probability[k]
                if rank[target] != rank[state]:
                    if p > 0:
                        low, high, leak = low + p * bounds[target, 0], high + p * bounds[target, 1], leak + p
                elif target != state:
                    work -= _add(link, weight, head, unsigned(place[target]), p)[1]
            while link[head] < i:
                j = link[head]
                link[head], p, at = link[j], weight[j], head
                low, high, leak = low + p * sums[j, 0], high + p * sums[j, 1], leak + p * sums[j, 2]
                work -= 1
                least[0] = min(least[0], p if p > 0 else 1.0)
                for k in range(unsigned(first_entry[j]), unsigned(first_entry[j + ONE])):
                    if column[k] != i:
                        at, steps = _add(link, weight, at, unsigned(column[k]), p * entry[k])
                        work -= steps
            if work < 0 or fill + len(members) > len(entry):
                return _TOO_DENSE
            pivot, j = leak, link[head]
            while j != head:
                column[unsigned(fill)], entry[unsigned(fill)] = j, weight[j]
                pivot, j, fill = pivot + weight[j], link[j], fill + 1
            if pivot < _TINY:
                if high > 0:
                    return _HOPELESS
                pivot, outcome = _LEAST_LEAK, _IMPROPER if low < 0 else outcome
                leak = max(leak, pivot if fill == first_entry[i] else 0.0)
            scale = 1 / pivot
            sums[i, 0], sums[i, 1], sums[i, 2], first_entry[i + ONE] = low * scale, high * scale, leak * scale, fill
            for k in range(unsigned(first_entry[i]), unsigned(fill)):
                short_loop()
                entry[k] *= scale
        for back in range(len(members)):
            i = unsigned(len(members) - 1 - back)
            low, high = sums[i, 0], sums[i, 1]
            for k in range(unsigned(first_entry[i]), unsigned(first_entry[i + ONE])):
                low += entry[k] * bounds[members[column[k]], 0]
                high += entry[k] * bounds[members[column[k]], 1]
            bounds[members[i], 0], bounds[members[i], 1] = low, high
    return outcome


@inlined
def _add(link: Ints, weight: Floats, at: int, column: int, amount: float) -> tuple[int, int]:
    """To an entry of the row in hand, which comes after `at`. Returns its column, and the steps that it took."""
    steps = 1
    while link[at] < column:
        at, steps = unsigned(link[at]), steps + 1
    if link[at] != column:
        link[column], link[at], weight[column] = link[at], column, 0.0
    weight[column] += amount
    return column, steps
