"""`estimate`: read the data, maximise their likelihood, and measure the uncertainty."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from mdpkit.bellman.rules.logit import Logit
from mdpkit.errors import ModelError
from mdpkit.estimation.covariance import Errors, covariance
from mdpkit.estimation.decisions import read_decisions
from mdpkit.estimation.design import PayoffFeatures
from mdpkit.estimation.likelihood import Likelihood
from mdpkit.estimation.maximum import OPTIMIZERS, maximise
from mdpkit.estimation.result import Estimation, checked_confidence
from mdpkit.estimation.specification import Specification
from mdpkit.model.arguments import check_count, check_model, check_required
from mdpkit.model.clock import NO_LOGIT
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import signed
from mdpkit.tables.table import Frame


def estimate(
    model: Model | MDP,
    data: Frame | str | os.PathLike[str],
    features: PayoffFeatures,
    *,
    names: Sequence[str] | None = None,
    weights: str | ArrayLike | None = None,
    errors: Errors | None = None,
    cluster: str | ArrayLike | None = None,
    confidence: float = 0.95,
    columns: Mapping[str, Any] | None = None,
    sheet: str | None = None,
    drop_missing: bool = False,
    temperature: float = 1.0,
    initial: ArrayLike | Mapping[str, float] | Estimation | None = None,
    optimizer: str = "L-BFGS-B",
    max_iter: int = 1000,
    max_states: int | None = None,
    threads: int | None = None,
) -> Estimation:
    """The θ under which logit choices best explain the data, if the payoff is the model's plus features · θ.

    The estimates are a strict local maximum of the likelihood, which the exact Hessian has confirmed. Parameters that
    the data cannot identify, and an optimiser that fails, raise `EstimationError`. A row that the model cannot produce
    raises `ModelError`.

    Args:
        model: The transitions, the discount, and any part of the payoff that is known. Where its payoffs are costs, so
            is features · θ. A `Model` is tabulated first.
        data: A frame, a dict of columns or the path of a table, with a row for each decision. It has the columns
            state and action, or one for each of their fields. Other columns are ignored.
        features: A function of (state, action), and of the model's params if it wants them, that gives a list, or a
            dict by name that may leave out zeros; {name: feature}, each in a form that `MDP.replace` takes; or an
            array, of pairs by features or of states by actions by features.
        names: Those of the parameters, in place of the features' own.
        weights: A column, or its name. A row counts as that many decisions.
        errors: "outer", the default, inverts the outer product of the scores, and "hessian" minus the Hessian.
            "sandwich" combines them, and stays valid if the model is wrong or the weights are a survey's.
        cluster: A column, or its name, for a sandwich that lets the rows of one cluster depend on each other.
        confidence: That of the intervals in the summary.
        columns: Other names for the columns, as {role: name}. A role is "state", "action" or one of their fields.
        sheet: The sheet of a workbook, if more than one holds such a table.
        drop_missing: Whether to leave out the rows with a missing cell, which are otherwise refused.
        temperature: The scale of the shocks, which sets the unit of θ.
        initial: The θ to start from, as a list, by name or as an earlier estimation. By default it is a quick
            estimate from the observed shares.
        optimizer: SciPy's "L-BFGS-B", "BFGS" or "trust-exact".
        max_iter: The most iterations of the optimiser.
        max_states: The most states of a `Model` to list.
        threads: How many to use; by default, all cores.

    Example:
        >>> data = {"mileage": [10, 10, 50, 50], "action": [0, 1, 0, 1], "buses": [999, 1, 490, 10]}
        >>> fit = mk.estimate(mk.gallery.bus(), data, mk.gallery.bus_features, weights="buses")
        >>> fit.names, round(fit.action(50)[1], 6)
        (['replacement', 'maintenance'], 0.02)
    """
    rule = Logit.of(temperature)
    confidence = checked_confidence(confidence)
    check_required("max_iter", max_iter)
    check_count("threads", threads)
    if optimizer not in OPTIMIZERS:
        raise ValueError(f"optimizer must be one of {', '.join(OPTIMIZERS)}; got {optimizer!r}.")
    if errors not in (None, *get_args(Errors)):
        raise ValueError(
            f"errors must be one of {', '.join(get_args(Errors))}; got {errors!r}. To cluster, give cluster=."
        )
    if cluster is not None and errors not in (None, "sandwich"):
        raise ValueError("Clustered standard errors are a sandwich. Leave out errors= or cluster=.")
    errors = errors or ("outer" if cluster is None else "sandwich")

    limits = {"max_states": max_states, "threads": threads}
    if (model := check_model(model)).clock:
        raise ModelError(NO_LOGIT)
    specification = Specification.of(model, features, names, rule.temperature, limits)
    mdp, design = specification.mdp, specification.design
    initial = initial.parameters if isinstance(initial, Estimation) else initial
    start = None if initial is None else specification.vector(initial, np.zeros(len(design.names)), "initial=")
    decisions = read_decisions(data, mdp, columns, sheet, weights, cluster, drop_missing)
    counts = decisions.counts(mdp.n_pairs)

    likelihood = Likelihood(mdp, signed(design.matrix, mdp.sense), counts, rule, threads)
    maximum = maximise(likelihood, start, design.names, optimizer, max_iter)
    matrix, degrees_of_freedom = covariance(maximum, decisions, errors)
    total = float(counts.sum())
    return Estimation(
        coefficients=maximum.point.theta,
        covariance=matrix,
        log_likelihood=maximum.point.value * total,
        n_observations=total,
        n_dropped=decisions.dropped,
        errors=errors if cluster is None else "clustered",
        confidence=confidence,
        iterations=maximum.iterations,
        specification=specification,
        degrees_of_freedom=degrees_of_freedom,
        counts=counts,
        probabilities=maximum.point.policy,
    )
