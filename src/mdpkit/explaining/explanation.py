"""What `explain` returns."""

import copy
import functools
import html
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from mdpkit.criteria.criterion import Criterion
from mdpkit.explaining.evidence import Evidence
from mdpkit.explaining.rules import Rules
from mdpkit.explaining.tree import condition, needed
from mdpkit.model.display import counted, with_margin
from mdpkit.model.labels import frame_of, label_array, listing
from mdpkit.model.terms import payoff_name
from mdpkit.policy.base import Policy
from mdpkit.policy.schedule import PolicyByTime
from mdpkit.results.result import Judged
from mdpkit.runtime.jit import Floats

if TYPE_CHECKING:
    import polars as pl


class Loss(NamedTuple):
    """What some rules were measured to be worth."""

    score: float
    loss: float
    margin: float
    worst: float | None
    source: str


class Explanation(Judged):
    """A few rules that are a policy, with what they lose against the policy that they explain.

    Attributes:
        rules: (condition, action) for each rule, as text. Each state meets exactly one condition.
        shares: Of the decisions that each rule makes, when the rules are followed.
        exact: Whether they were shown to take the policy's action, or one as good, in every state.
        score: Their value from the start or, without one, over all states alike; or their long-run average.
        loss: How much worse that is than the policy's. It is negative if the rules do better.
        margin: The most that `loss` is out by: proven, or for 95% confidence if it was simulated.
        worst_loss: The most that they lose from any state, if they were evaluated exactly; otherwise None.
        source: "evaluated exactly" or "simulated".
    """

    _public: ClassVar[tuple[str, ...]] = (
        *("exact", "loss", "margin", "rules", "score", "shares", "source", "to_frame", "worst_loss"),
    )

    def __init__(
        self, rules: Rules, criterion: Criterion, evidence: Evidence, visits: Floats, found: Loss, *, exact: bool
    ) -> None:
        self._rules: Policy = rules
        self._criterion, self._sense, self.exact = criterion, rules.model.sense, exact
        self._measure = f"{criterion.name} {payoff_name(self._sense)}"
        self.score, self.loss, self.margin, self.worst_loss, self.source = found
        columns = [column[evidence.acting] for column in evidence.columns]
        passes = functools.cache(lambda test: test.passed(test.term.of(columns)))
        names_of = functools.cache(
            lambda term: list(dict.fromkeys(term.of(columns).tolist())) if rules.listable else []
        )
        self.rules = [
            (condition(needed(path, passes) if rules.listable else path, names_of), str(choice))
            for choice, path in rules.tree.leaves()
        ]
        made = np.array([visits[rows].sum() for _, rows in rules.tree.sorted_out(evidence.columns, evidence.acting)])
        self.shares: list[float] = (made / (made.sum() or 1)).tolist()
        self._note = _note_on_feasibility(rules, evidence)

    def over_horizon(self, policy: PolicyByTime, criterion: Criterion) -> "Explanation":
        """Of rules whose first field is the time. `policy` takes their actions in the model without that field."""
        timed = copy.copy(self)
        timed._rules = policy
        timed._criterion = criterion
        timed._measure = f"{payoff_name(self._sense)} over the horizon"
        return timed

    def action(self, state: Any, time: int = 0) -> Any:
        """The rules' action in `state` after `time` decisions, which matters only over a horizon. None if terminal."""
        return self._rules.action(state, time) if isinstance(self._rules, PolicyByTime) else self._rules.action(state)

    def bare(self) -> Policy:
        return self._rules

    def for_model(self, model: Any) -> Policy:
        return self._rules.for_model(model)

    def own_criterion(self) -> Criterion | None:
        return None if self._criterion.name == "discounted" else self._criterion

    def to_frame(self) -> "pl.DataFrame":
        """A Polars frame with a row for each rule: when, action and share."""
        when, action = map(label_array, zip(*self.rules, strict=True))
        return frame_of({"when": when, "action": action, "share": np.array(self.shares)})

    def __str__(self) -> str:
        rows = [("when", "action", "share")]
        rows += [(*rule, f"{share:.1%}") for rule, share in zip(self.rules, self.shares, strict=True)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"{when:<{widths[0]}}  {action:<{widths[1]}}  {share:>{widths[2]}}" for when, action, share in rows]
        return "\n".join([*lines, *filter(None, [self._note]), self._verdict()])

    def _verdict(self) -> str:
        if self.exact:
            return "These rules are exact: in every state they take the policy's action, or one as good."
        if not np.isfinite(self.loss):
            return f"These rules have no finite {self._measure}. Allow more of them."
        simulated = self.source == "simulated"
        loss = with_margin(self.loss, self.margin) if simulated else f"{self.loss:z.4g}"
        score = f"about {self.score:.4g}" if simulated else f"{self.score:.6g}"
        worst = "" if self.worst_loss is None else f" From the worst state they lose {self.worst_loss:z.4g}."
        return f"These rules lose {loss} against the policy ({self.source}).\nTheir {self._measure} is {score}.{worst}"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def __repr__(self) -> str:
        return (
            f"<Explanation: {counted(len(self.rules), 'rule')}, {'exact' if self.exact else f'loss {self.loss:z.4g}'}>"
        )


def _note_on_feasibility(rules: Rules, evidence: Evidence) -> str:
    wanted = evidence.wanted_by(rules.tree)
    other = evidence.replaced(wanted, evidence.acting)
    if not other.any():
        return ""
    if (np.diff(evidence.first)[evidence.acting[other]] == 1).all():
        return "Where only one action is feasible, take it."
    if rules.ranking.numeric:
        return "Where a rule's action is not feasible, take the nearest one that is."
    taken = evidence.code[evidence.nearest(wanted[other], evidence.acting[other])]
    order = rules.ranking.actions[: int(evidence.number[taken].max()) + 1]
    return (
        f"Where a rule's action is not feasible, take the first that is, in this order: {listing(order, len(order))}."
    )
