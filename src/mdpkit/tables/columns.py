"""Which column of a transition table is which, and whether the others can be ignored."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from mdpkit.errors import ModelError
from mdpkit.model.faults import Faults
from mdpkit.model.terms import SUM_TOLERANCE

_SPELLINGS = {
    "state": ("state", "idstatefrom", "statefrom", "s", "from", "fromstate"),
    "action": ("action", "idaction", "a"),
    "next_state": ("nextstate", "idstateto", "stateto", "snext", "to", "tostate"),
    "probability": ("probability", "prob", "p"),
    "reward": ("reward", "rewards", "r"),
    "cost": ("cost", "costs"),
    "terminated": ("terminated", "done"),
    "outcome": ("idoutcome",),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
TIMED = ("rate", "duration", "reward_rate", "cost_rate")
"""The roles of a model in continuous time. Each has just its own name, since others could mean other things."""
_RIVALS = {"reward": "cost", "cost": "reward"}
PAYOFF, IGNORE = "reward or cost", "ignore"

_DISCOUNTS = ("discount", "discountfactor", "discountrate", "gamma")
_VERSIONS = "scenario|model|version|variant|period|stage|epoch|step|timestep|time|year|month|week|day"
_PERHAPS_VERSIONS = f"{_VERSIONS}|outcome|t|case|sample"  # these also describe single rows
_ROUNDED = 0.05  # how far from 1 a version's sum may be; it only decides which refusal is given
_NAMES_SHOWN = 12

# The names of columns that belong to a process in continuous time, such as "Mean holding time (h)" or rate_per_day.
_TIME_UNITS = "(?:millisecond|second|sec|minute|min|hour|hr|day|week|month|year)s?|ms|[shd]"
_TIMING = re.compile(
    "(?:mean|avg|average|expected|transition|event|jump|exit|step|action|arrival|service|failure|repair|cost|reward)*"
    "(?:duration|delay|sojourn(?:time)?|dwell(?:time)?|elapsed(?:time)?|tau|dt|deltat|hours|minutes|seconds|days"
    "|(?:holding|hold|waiting|residence|transition|service|travel|mean|expected)time|timespent|timetaken|timeinstate"
    "|rate|intensity|intensities|hazard(?:rate)?|lambda)s?"
    rf"(?:(?:in|per)?(?:{_TIME_UNITS})|[(\[].*[)\]])?"
)
_AS_TIMED = "If it holds rates or durations, name it rate or duration, or give it that role in columns=."
_OTHERWISE = f"or give it the role {IGNORE!r} in columns="


class Wanted(NamedTuple):
    """The columns that a reader looks for."""

    role: Callable[[object], str | None]
    """Of a column with this name."""
    positions: Callable[[Sequence[object], str], dict[str, int]]
    """Checks a whole header, named by the second argument, and finds each role in it."""
    advice: str
    order: tuple[str, ...] = ()
    """The roles by position, if the table may do without names."""


def role_of(name: object) -> str | None:
    """What a column of this name holds, whatever its letter case, spaces and underscores."""
    return _ROLES.get(_bare(name))


def model_columns(columns: Any = None) -> Wanted:
    barred = {"terminated": "Leave it out, and name the states where the process ends in terminal=."}
    return wanted(("state", "action", "next_state", "probability", PAYOFF), barred, columns, timed=True)


def logged_columns(columns: Any = None) -> Wanted:
    """Of transitions that happened, which have no probabilities and may mark endings."""
    return wanted(("state", "action", "next_state", PAYOFF), {"probability": "Load it as a model."}, columns)


def wanted(needed: tuple[str, ...], barred: Mapping[str, str], columns: Any, *, timed: bool = False) -> Wanted:
    """`barred` gives the remedy for each role that does not belong. `columns` is the user's {role: name}."""
    given, ignored = _given(columns)
    known = _ROLES | {_bare(role): role for role in TIMED if timed}
    if not timed:
        barred = {**barred, **dict.fromkeys(TIMED, "Only a model in one table may be in continuous time.")}
    roles = {name: role for name, role in known.items() if role not in given and _RIVALS.get(role) not in given}
    roles |= {_bare(name): role for role, name in given.items()} | dict.fromkeys(map(_bare, ignored), IGNORE)
    advice = f"Name the columns {', '.join(needed[:-1])}, and {needed[-1]}; or say which is which in columns=."
    optional = (*_RIVALS, *TIMED, "terminated") if PAYOFF in needed else ()

    def positions(names: Sequence[object], where: str) -> dict[str, int]:
        found: dict[str, int] = {}
        for position, name in enumerate(names):
            _check_timeless(name, roles.get(_bare(name)), where, timed=timed)
            role = roles.get(_bare(name), IGNORE)
            if role in found:
                raise ModelError(
                    f"{where} has two columns for the {role}: {names[found[role]]!r} and {name!r}. Keep one."
                )
            if role in barred:
                raise ModelError(f"{where} has a column {name!r}, which does not belong here. {barred[role]}")
            if role != IGNORE:
                found[role] = position
        _check_timing(found, where)
        if found.keys() & {"reward", "reward_rate"} and found.keys() & {"cost", "cost_rate"}:
            raise ModelError(f"{where} has both a reward and a cost column. Keep one; a reward is a negative cost.")
        has = f"it has {', '.join(map(repr, names[:_NAMES_SHOWN]))}"
        present = {*found, PAYOFF} if found.keys() & {*_RIVALS, "reward_rate", "cost_rate"} else set(found)
        present |= {"probability"} if "rate" in found and "probability" not in given else set()
        for role, name in given.items():
            if role in (*needed, *optional) and role not in (*present, *barred):
                raise ModelError(f"{where} has no column {name!r}, which columns= gives for the {role}; {has}.")
        if missing := [role for role in needed if role not in present]:
            elsewhere = " If they are in a second file, name it in rewards= or costs=." if missing == [PAYOFF] else ""
            raise ModelError(f"{where} has no column for the {', '.join(missing)}; {has}. {advice}{elsewhere}")
        return found

    return Wanted(lambda name: roles.get(_bare(name)), positions, advice)


def _check_timeless(name: object, role: str | None, where: str, *, timed: bool) -> None:
    """To pass over rates or durations would be to solve another problem."""
    if role is None and _TIMING.fullmatch(_bare(name)):
        remedy = _AS_TIMED if timed else "Only a model in one table may have rates or durations."
        raise ModelError(
            f"{where} has a column {name!r}, but without a role for it every step of a model takes the same time. "
            f"{remedy} If the column does not matter, remove it {_OTHERWISE}."
        )


def _check_timing(found: Mapping[str, int], where: str) -> None:
    if "rate" in found and (rivals := found.keys() & {"probability", "duration"}):
        raise ModelError(
            f"{where} has both a rate and a {max(rivals)} column. Give each transition a rate, or a probability and "
            f"a duration. If a column does not matter, remove it {_OTHERWISE}."
        )
    if (running := found.keys() & {"reward_rate", "cost_rate"}) and not found.keys() & {"rate", "duration"}:
        raise ModelError(
            f"{where} has a {min(running)} column, which is per unit of time, but no rate or duration. Add one, or "
            f"remove the column {_OTHERWISE}."
        )


def _given(columns: Any) -> tuple[dict[str, Any], list[Any]]:
    """The user's name for each role, and the names to ignore."""
    if not isinstance(columns, Mapping | None):
        raise ModelError(f"columns= is {columns!r}. Give {{role: name}}, such as {{'state': 'Zustand'}}.")
    given = dict(columns or {})
    ignored = given.pop(IGNORE, [])
    ignored = [ignored] if isinstance(ignored, str) or not isinstance(ignored, Iterable) else list(ignored)
    for role, name in given.items():
        if role not in (*_SPELLINGS, *TIMED):
            turned = f" Did you mean {{{name!r}: {role!r}}}?" if name in list(_SPELLINGS) else ""
            raise ModelError(
                f"columns= has the role {role!r}. Choose from {', '.join([*_SPELLINGS, *TIMED, IGNORE])}.{turned}"
            )
    names = [*given.values(), *ignored]
    if twice := [name for name in names if list(map(_bare, names)).count(_bare(name)) > 1]:
        raise ModelError(f"columns= gives the column {twice[0]!r} two roles. Give each role its own.")
    return given, ignored


def _bare(name: object) -> str:
    return re.sub(r'[\s_."-]', "", str(name).lower())


def check_extra(
    name: str,
    cells: Callable[[], pl.Series],
    rows: Callable[[], pl.DataFrame],
    locate: Callable[[int], str],
    *,
    discount: float | None,
    sums_are_off: bool,
    faults: Faults,
) -> None:
    """Report a column without a role that would change what the table means.

    `cells` gives its text, and `rows` the table's state, action, next_state and probability. Most columns need neither.
    """
    bare = _bare(name).removeprefix("id").removesuffix("id")
    if bare in _DISCOUNTS:
        _check_discounts(name, cells(), locate, discount, faults)
        return
    is_version = re.fullmatch(_VERSIONS, bare)
    if not (sums_are_off or is_version):
        return
    table = rows().with_columns(extra=cells()).with_row_index("row")
    second = _second_version(table, bool(re.fullmatch(_PERHAPS_VERSIONS, bare))) if sums_are_off else []
    if second:
        problem = f"a second {name!r} begins, so the table holds several versions of the transitions"
        remedy = f"Keep the rows of one, make it part of the state, {_OTHERWISE}"
        faults.add("extra columns", second, lambda row: f"{locate(row)}: {problem}. {remedy}.")
    elif is_version and len(varying := table.filter(_differs("state"))):
        faults.note(
            f"{locate(varying['row'][0])}: the column {name!r} is ignored, though it varies within a state. "
            f"If it matters, make it part of the state; if not, remove it {_OTHERWISE}."
        )
    elif bare == "time" and table["extra"].n_unique() > 1:
        faults.note(
            f"The column {name!r} is ignored, and every step takes the same time. If it holds durations, name it "
            f"duration; if not, remove it {_OTHERWISE}."
        )


def _check_discounts(
    name: str, cells: pl.Series, locate: Callable[[int], str], discount: float | None, faults: Faults
) -> None:
    text = cells.str.strip_chars().replace("", None)
    spelt = text.str.replace(",", ".").cast(pl.Float64, strict=False).cast(pl.String).fill_null(text)
    first = text.is_not_null().arg_max()
    if first is None or text[first] is None:
        return
    changes = (spelt != spelt[first]).arg_true().head(1).to_list()
    problem = f"the column {name!r} changes, but a model has one discount. Remove the column, {_OTHERWISE}."
    faults.add("extra columns", changes, lambda row: f"{locate(row)}: {problem}")
    if not changes and discount is not None and spelt[first] != str(float(discount)):
        faults.note(f"{locate(first)}: the column {name!r} says {text[first]}, but the discount is {discount}.")


def _second_version(table: pl.DataFrame, suspect: bool) -> list[int]:
    """The first row of a pair's second version, if there is one.

    Any column marks versions if its blocks sum to 1. One with a `suspect` name need only repeat a transition.
    """
    pair = ("state", "action")
    mass = pl.col("probability").sum()
    too_much = mass.over(pair) > 1 + SUM_TOLERANCE
    whole = (mass.over(*pair, "extra") - 1).abs() < _ROUNDED
    blocks = table.filter(too_much & (pl.col("extra").n_unique().over(pair) > 1))
    if len(blocks) and blocks.select(whole.mean()).item() > 0.5 and (suspect or table["extra"].is_duplicated().any()):
        return blocks.filter(_differs(*pair))["row"].head(1).to_list()
    return blocks.filter(_differs(*pair, "next_state"))["row"].head(1).to_list() if suspect else []


def _differs(*group: str) -> pl.Expr:
    return pl.col("extra").ne_missing(pl.col("extra").first().over(group))
