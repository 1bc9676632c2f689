"""Solve Markov decision processes quickly, with proven error bounds."""

import importlib
from typing import TYPE_CHECKING, Any

from mdpkit.tables import forks as _forks  # noqa: F401  (it must see every fork from now on)

__version__ = "0.2.0"

if TYPE_CHECKING:
    from mdpkit import constraints as constraints
    from mdpkit import features as features
    from mdpkit import gallery as gallery
    from mdpkit.approximation.fit import Fit as Fit
    from mdpkit.approximation.lookahead import lookahead as lookahead
    from mdpkit.approximation.lralp import lralp as lralp
    from mdpkit.approximation.resampling import resample as resample
    from mdpkit.approximation.sampling import geometric_states as geometric_states
    from mdpkit.approximation.sampling import visited_states as visited_states
    from mdpkit.approximation.theory import error_analysis as error_analysis
    from mdpkit.compiler.tabulate import tabulate as tabulate
    from mdpkit.errors import ConvergenceWarning as ConvergenceWarning
    from mdpkit.errors import ModelError as ModelError
    from mdpkit.errors import SlowModelWarning as SlowModelWarning
    from mdpkit.errors import ToleranceError as ToleranceError
    from mdpkit.errors import UnboundedError as UnboundedError
    from mdpkit.errors import UnseenWarning as UnseenWarning
    from mdpkit.exact.constrained import solve_constrained as solve_constrained
    from mdpkit.exact.evaluate import evaluate as evaluate
    from mdpkit.exact.solve import solve as solve
    from mdpkit.exact.stepper import Stepper as Stepper
    from mdpkit.io.checking.check import check as check
    from mdpkit.io.checking.report import Report as Report
    from mdpkit.io.environments import from_gymnasium as from_gymnasium
    from mdpkit.io.loading import load as load
    from mdpkit.io.saving import save as save
    from mdpkit.learning.learn import learn as learn
    from mdpkit.learning.result import Learning as Learning
    from mdpkit.learning.sources import Sampler as Sampler
    from mdpkit.learning.stopping import optimal_stopping as optimal_stopping
    from mdpkit.model.arrays import from_arrays as from_arrays
    from mdpkit.model.arrays import from_pairs as from_pairs
    from mdpkit.model.functions import Model as Model
    from mdpkit.model.mdp import MDP as MDP
    from mdpkit.plots.figure import plot as plot
    from mdpkit.results.solution import Evaluation as Evaluation
    from mdpkit.results.solution import Interrupted as Interrupted
    from mdpkit.results.solution import Solution as Solution
    from mdpkit.simulation.simulate import simulate as simulate
    from mdpkit.simulation.simulation import Simulation as Simulation
    from mdpkit.simulation.visits import occupancy as occupancy
    from mdpkit.simulation.visits import stationary_distribution as stationary_distribution
    from mdpkit.tables.estimate import Estimate as Estimate
    from mdpkit.tables.estimate import from_log as from_log
    from mdpkit.tables.table import from_table as from_table

# Each name is imported on first use, so that `import mdpkit` loads nothing heavy.
_EXPORTS = {
    "approximation.fit": ["Fit"],
    "approximation.lookahead": ["lookahead"],
    "approximation.lralp": ["lralp"],
    "approximation.resampling": ["resample"],
    "approximation.sampling": ["geometric_states", "visited_states"],
    "approximation.theory": ["error_analysis"],
    "exact.constrained": ["solve_constrained"],
    "simulation.simulate": ["simulate"],
    "simulation.simulation": ["Simulation"],
    "simulation.visits": ["occupancy", "stationary_distribution"],
    "results.solution": ["Evaluation", "Interrupted", "Solution"],
    "exact.evaluate": ["evaluate"],
    "exact.solve": ["solve"],
    "io.checking.check": ["check"],
    "io.checking.report": ["Report"],
    "io.environments": ["from_gymnasium"],
    "io.loading": ["load"],
    "io.saving": ["save"],
    "exact.stepper": ["Stepper"],
    "learning.learn": ["learn"],
    "learning.result": ["Learning"],
    "learning.sources": ["Sampler"],
    "learning.stopping": ["optimal_stopping"],
    "model.arrays": ["from_arrays", "from_pairs"],
    "errors": [
        "ConvergenceWarning",
        "ModelError",
        "SlowModelWarning",
        "ToleranceError",
        "UnboundedError",
        "UnseenWarning",
    ],
    "tables.estimate": ["Estimate", "from_log"],
    "model.functions": ["Model"],
    "compiler.tabulate": ["tabulate"],
    "model.mdp": ["MDP"],
    "tables.table": ["from_table"],
    "plots.figure": ["plot"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
_PACKAGES = ["constraints", "features", "gallery"]
__all__ = [*_HOMES, *_PACKAGES]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"mdpkit.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'mdpkit' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"mdpkit.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
