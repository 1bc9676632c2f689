"""What a property asks, in the terms of a model: which states end it, what pays, and for how many steps."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from mdpkit.errors import ModelError
from mdpkit.model.terms import Sense

ALL_REWARDS = frozenset({"steps", "exit"})
"""JANI's words for those of transitions, and those of states."""

_QUOTED = re.compile(r'"([^"]*)"')
_TEMPORAL = re.compile(r"(?<![\w.])(?:[FGX] |U[ <>\[r]|(?:[PRT]|LRA)(?:min|max)?(?:=\?|[<>]=?\S+ \[|\{))")
_AT_MOST = re.compile(r" U(?:steps)?(<=?)")
_TOTAL = re.compile(r"C(?:\[[a-z, ]*\])?(?P<bound>.*)")
_FRACTION = re.compile(r"\d+/\d+")  # Storm prints 0.3 as a bare 3/10, so x / 0.3 would read back as x / 3 / 10
_GROUPING = re.compile(r"[() ]")
_NAMES = {
    "GloballyFormula": "G (always)",
    "ConditionalFormula": "a conditional probability",
    "InstantaneousRewardFormula": "I (an instantaneous reward)",
    "LongRunAverageRewardFormula": "a long-run average",
    "LongRunAverageOperatorFormula": "a long-run average",
    "DiscountedTotalRewardFormula": "a discounted reward",
    "DiscountedCumulativeRewardFormula": "a discounted reward",
    "MultiObjectiveFormula": "multi (several objectives)",
}
_SUPPORTED = "Ask for P of F or U, perhaps with a bound on the steps; for R of F, C or C<=k; or for T of F."


class Question(NamedTuple):
    formula: Any
    operator: str
    """P for a probability, R for a reward, or T for a number of steps."""
    sense: Sense | None
    structure: str | None
    target: Any = None
    """The condition that ends the process, or None."""
    constraint: Any = None
    """The one that must hold until then, or None."""
    steps: int | None = None
    filtered: bool = False
    """Whether it asks for the least or the greatest value among the initial states."""

    @property
    def labels(self) -> list[str]:
        return _QUOTED.findall(f"{self.target} {self.constraint}")


def parsed(stormpy: Any, text: str, program: Any) -> Any:
    try:
        return stormpy.parse_property(text, program)
    except (RuntimeError, stormpy.exceptions.StormError) as error:
        reason = " ".join(str(error).split())
        raise ModelError(
            f"Storm cannot read the property {text!r}. Check its syntax and its variables' names; "
            f'a label goes in double quotes, as in [F "goal"]. {reason}'
        ) from None


def question_of(stormpy: Any, stated: Any) -> Question:
    """From Storm's property, whose constants have their values."""
    logic, formula = stormpy.logic, stated.get_raw_formula()
    kinds = {logic.ProbabilityOperatorFormula: "P", logic.RewardOperatorFormula: "R", logic.TimeOperatorFormula: "T"}
    if (operator := kinds.get(type(formula))) is None:
        _refuse(formula, _NAMES.get(type(formula).__name__, "no P, R or T around the whole"))
    if formula.has_bound:
        _refuse(formula, "a threshold", "Ask for the value with min=? or max=?, and compare it.")
    summary = re.search(r"Obtain the (\w+)[^']*'(.*)'-states", str(stated))
    if summary and (summary[2] != '"init"' or summary[1] not in ("values", "minimum", "maximum", "average")):
        _refuse(formula, "a filter", "Leave it out: the solution has the value of every state.")
    sense: Sense | None = None
    if formula.has_optimality_type:
        sense = "min" if formula.optimality_type.name.lower().startswith("min") else "max"
    structure = formula.reward_name if operator == "R" and formula.has_reward_model_name() else None
    filtered = bool(summary and summary[1] in ("minimum", "maximum"))
    question = Question(formula, operator, sense, structure, filtered=filtered)._replace(
        **_path(stormpy, formula, operator)
    )
    for condition in (question.target, question.constraint):
        if _TEMPORAL.search(_QUOTED.sub("", str(condition))) and not isinstance(
            condition, logic.AtomicExpressionFormula
        ):
            _refuse(formula, "one operator nested in another")
    return question


def _path(stormpy: Any, formula: Any, operator: str) -> dict[str, Any]:
    """The fields of a `Question` that come from within the brackets."""
    logic, path = stormpy.logic, formula.subformula
    kind, text = type(path).__name__, str(path)
    if isinstance(path, logic.EventuallyFormula):
        return {"target": path.subformula}
    if operator == "P" and isinstance(path, logic.UntilFormula):
        return {"target": path.right_subformula, "constraint": path.left_subformula}
    if operator == "P" and isinstance(path, logic.BoundedUntilFormula):
        steps = _steps(formula, path)
        return {"target": path.right_subformula, "constraint": path.left_subformula, "steps": steps}
    if operator == "R" and kind not in _NAMES and (total := _TOTAL.fullmatch(text)):
        if not total["bound"]:
            return {}
        if total["bound"].startswith("rew"):
            _refuse(formula, "a bound on a reward")
        # stormpy shows the bound of an until only.
        until = stormpy.parse_property(f"P=? [F{total['bound'].removeprefix('steps')} true]").get_raw_formula()
        return {"steps": _steps(formula, until.subformula)}
    _refuse(formula, _NAMES.get(kind, "X (next)" if text.startswith("X") else f"{operator} of {text}"))


def _steps(formula: Any, until: Any) -> int:
    """The bound's kind comes from Storm's text, since stormpy does not tell it."""
    if until.is_multi_dimensional:
        _refuse(formula, "several bounds")
    relation = _AT_MOST.search(_QUOTED.sub("", str(until)))
    if relation is None:
        _refuse(formula, "a bound on a reward" if " Urew{" in str(until) else "a lower bound on the steps")
    limit = until.upper_bound_expression
    steps = -1 if limit.contains_variables() else limit.evaluate_as_double() - (relation[1] == "<")
    if steps < 0 or steps != int(steps):
        _refuse(formula, f"the bound {relation[1]}{limit}", "Allow a whole number of steps, from 0 up.")
    return int(steps)


def _refuse(formula: Any, what: str, remedy: str = _SUPPORTED) -> NoReturn:
    raise ModelError(f"The property {formula} has {what}, which mdpkit does not answer. {remedy}")


def for_building(stormpy: Any, question: Question, program: Any) -> Question:
    """With each condition as one expression, and no bound: only then does Storm build nothing beyond the target.

    The only way there is through Storm's printing, which does not always read back the same. Then it builds everything.
    """
    atomic = stormpy.logic.AtomicExpressionFormula | stormpy.logic.AtomicLabelFormula | None
    plain = question.steps is None and all(isinstance(own, atomic) for own in (question.target, question.constraint))
    if plain or question.target is None or {"init", "deadlock"} & set(question.labels):
        return question
    before = "F" if question.constraint is None else f"({_written_out(question.constraint, program)}) U"
    path = f"{before} ({_written_out(question.target, program)})"
    name = "" if question.structure is None else f'{{"{question.structure}"}}'
    try:
        simple = question_of(stormpy, stormpy.parse_property(f"{question.operator}{name}=? [{path}]", program))
    except (RuntimeError, stormpy.exceptions.StormError):
        return question
    if _GROUPING.sub("", str(simple.formula.subformula)) != _GROUPING.sub("", path):  # as with mod
        return question
    return question._replace(formula=simple.formula, target=simple.target, constraint=simple.constraint)


def _written_out(condition: Any, program: Any) -> str:
    """With each label's expression in its place. In JANI, a label is a variable."""
    prism = hasattr(program, "get_label_expression")
    text = _QUOTED.sub(lambda own: f"({program.get_label_expression(own[1]) if prism else own[1]})", str(condition))
    return _FRACTION.sub(r"(\g<0>)", text)


def jani_sums(path: Path) -> dict[str, tuple[Any, frozenset[str]] | None]:
    """Each property of a JANI file by its name: the expression that it adds up and the rewards that count, or None."""

    def sums(part: Any) -> Iterator[tuple[Any, frozenset[str]]]:
        if isinstance(part, dict) and "exp" in part and part.get("accumulate"):
            yield part["exp"], ALL_REWARDS & set(part["accumulate"])
        elif isinstance(part, dict | list):
            for inner in part.values() if isinstance(part, dict) else part:
                yield from sums(inner)

    return {own["name"]: next(sums(own), None) for own in json.loads(path.read_bytes()).get("properties", [])}
