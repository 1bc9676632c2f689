"""`resample`: rounds of `lralp`, in which each greedy policy supplies the states of the next program's constraints."""

import numbers
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from mdpkit.approximation.constraints import at_sample
from mdpkit.approximation.fit import Fit, Round
from mdpkit.approximation.generation import IllConditionedError
from mdpkit.approximation.lralp import Relevance, check_slack, lralp
from mdpkit.approximation.sampling import as_relevance
from mdpkit.criteria.problem import CriterionName, criterion_of
from mdpkit.errors import ConvergenceWarning, ModelError, UnboundedError
from mdpkit.features.builders import FeaturesLike
from mdpkit.model.arguments import check_count, check_model, check_required, check_setting, checked_seed
from mdpkit.model.functions import Model
from mdpkit.model.mdp import MDP
from mdpkit.model.terms import Sense, signed
from mdpkit.policy.reading import PolicyLike
from mdpkit.results.result import Interrupted
from mdpkit.runtime.progress import Progress
from mdpkit.runtime.team import Communicator, team_of
from mdpkit.simulation.simulate import checked_steps
from mdpkit.simulation.simulation import Interval
from mdpkit.simulation.state_sampling import spaced_visits

_Attempt = Callable[[list[Any] | None, float], tuple[Fit, float, float]]


def resample(
    model: Model | MDP,
    features: FeaturesLike,
    relevance: Relevance | None = None,
    rounds: int = 10,
    samples: int = 10_000,
    seed: int | None = None,
    *,
    slack: float | Iterable[float] = 0.0,
    criterion: CriterionName | None = None,
    spacing: int = 20,
    steps: int | None = None,
    runs: int = 1000,
    warmup: int = 0,
    time_limit: float | None = None,
    progress: bool = False,
    threads: int | None = None,
    comm: "Communicator | None" = None,
) -> Fit:
    """Fit the features in rounds, each with constraints where the last round's policy goes, and keep the best policy.

    Every program's policy is scored by simulation. These trials share their random numbers with each other, but not
    with the samples, nor with a later simulation with `seed`. Ctrl-C raises `Interrupted`, with the best fit so far.

    Args:
        model: A stored model or a `Model`, with a discount below 1.
        features: As for `lralp`.
        relevance: As for `lralp`, but by default the visits of random actions. It is the same in all rounds, and gives
            the first its constraints.
        rounds: The most rounds.
        samples: How many states to draw for a round.
        seed: Settles all the random numbers.
        slack: As for `lralp`; or several, which each round tries in turn.
        criterion: What a trial scores: "discounted" (the default), "total" or "average".
        spacing: The mean number of steps between two states that are drawn. A run begins anew when it ends and, under
            the discounted criterion, with a chance of 1 - discount at each step.
        steps: The length of a trial's runs, as for `simulate`.
        runs: The number of runs in a trial.
        warmup: The steps at the start of each run that do not count towards an average.
        time_limit: No round begins after this many seconds.
        progress: Whether to show a line of progress.
        threads: How many to use; by default, all cores.
        comm: An mpi4py communicator, whose ranks share the rows and the trials.

    Example:
        >>> queue = mk.tabulate(mk.gallery.queue(size=20, discount=0.9))
        >>> fit = mk.resample(queue, mk.features.polynomial(2), rounds=2, samples=50, seed=0, runs=20)
        >>> len(fit.rounds), sum(entry.kept for entry in fit.rounds)
        (2, 1)
    """
    model = check_model(model)
    for name, count in (("rounds", rounds), ("samples", samples), ("spacing", spacing)):
        check_required(name, count)
    check_count("threads", threads)
    check_setting("time_limit", time_limit, numbers.Real, 0, "a number of seconds from 0 up")
    judged_by = criterion_of(model.discount, criterion)
    checked_steps(judged_by, model.discount, steps, runs, warmup)
    budgets = _budgets(slack)
    survival = model.discount if judged_by.discounts else 1.0
    if relevance is None and model.start is None:
        raise ModelError("The model has no start from which to draw states. Give it one, or give relevance=.")

    with team_of(comm) as team, Progress(wanted=progress and team.rank == 0) as line:
        seed = team.broadcast(checked_seed(seed))
        ledger = _Ledger(model.sense)
        sample_rng = np.random.default_rng([seed, 2])  # a stream that no simulation with `seed` shares
        trial_seed, first_seed = sample_rng.integers(2**63, size=2).tolist()

        def draw(source: Model | MDP, policy: PolicyLike, rng: np.random.Generator) -> list[Any]:
            own = team.together(lambda: spaced_visits(source, policy, samples, spacing, rng, threads, survival))
            return team.broadcast(own)

        def attempt(sample: list[Any] | None, budget: float) -> tuple[Fit, float, float]:
            line.show(ledger.seconds, lambda: ledger.summary(number, rounds))
            fit = lralp(model, features, relevance, at_sample(sample), seed, slack=budget, threads=threads, comm=team)
            options = {"criterion": criterion, "warmup": warmup, "threads": threads, "comm": team}
            scores = fit.simulate(steps, runs, trial_seed, **options).scores()
            return fit, float(scores.mean()), Interval.of_mean(scores, 0.95).margin(scores.mean())

        if relevance is None:
            relevance = as_relevance(model, draw(model, "uniform", np.random.default_rng(first_seed)))
        relevance = list(relevance) if isinstance(relevance, Iterator) else relevance
        try:
            for number in range(1, int(rounds) + 1):
                sample = draw(ledger.leader.started, ledger.leader, sample_rng) if number > 1 else None
                ledger.play(number, sample, budgets, attempt)
                if time_limit is not None and team.broadcast(ledger.seconds >= time_limit):
                    break
        except KeyboardInterrupt:
            if not ledger.rounds or team.size > 1:
                raise
            raise Interrupted(ledger.best()) from None
        except Exception as error:
            if ledger.rounds:
                error.solution = ledger.best()  # type: ignore[attr-defined]
                error.add_note("The best fit of the earlier programs is this exception's .solution.")
            raise
    return ledger.best()


def _budgets(slack: Any) -> list[float]:
    budgets = list(map(check_slack, slack if np.iterable(slack) and not isinstance(slack, str) else [slack]))
    if not budgets:
        raise ValueError("slack is empty. Give a number, or several to try in each round.")
    return budgets


class _Ledger:
    """The score of each program so far, and the fit with the best."""

    def __init__(self, sense: Sense) -> None:
        self._sense, self._began = sense, time.perf_counter()
        self.rounds: list[Round] = []
        self._kept: tuple[Round, Fit]
        self.leader: Fit
        """The best of the latest round."""

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def play(self, number: int, sample: list[Any] | None, budgets: list[float], attempt: _Attempt) -> None:
        """Once there is a fit to lose, a program that cannot be solved is passed over."""
        winner: list[tuple[Round, Fit]] = []
        for budget in budgets:
            try:
                fit, score, margin = attempt(sample, budget)
            except (IllConditionedError, UnboundedError) as error:
                if not self.rounds:
                    raise
                warnings.warn(f"Round {number} is passed over at slack {budget:g}. {error}", ConvergenceWarning, 3)
                continue
            entry = Round(number, budget, score, margin, self.seconds, kept=False)
            winner = [self._best_of([*winner, (entry, fit)])]
            self.leader = winner[0][1]
            self._kept = self._best_of([self._kept, *winner]) if self.rounds else winner[0]
            self.rounds.append(entry)

    def best(self) -> Fit:
        kept, fit = self._kept
        fit.rounds = [entry._replace(kept=entry is kept) for entry in self.rounds]
        return fit

    def summary(self, number: int, rounds: int) -> str:
        scores = f"; last score {self.rounds[-1].score:.5g}, best {self._kept[0].score:.5g}" if self.rounds else ""
        return f"round {number} of {rounds}{scores}"

    def _best_of(self, trials: list[tuple[Round, Fit]]) -> tuple[Round, Fit]:
        """The earliest, if they tie."""
        return max(trials, key=lambda trial: signed(trial[0].score, self._sense))
