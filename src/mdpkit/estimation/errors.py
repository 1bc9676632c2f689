"""Why an estimation gave no estimates."""

from collections.abc import Sequence

from mdpkit.errors import ModelError


class EstimationError(ModelError):
    """The data cannot identify some parameters, or the optimiser failed.

    Args:
        message: What was found, and the remedy.
        names: The parameters that cannot be identified, if that is the cause.
    """

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = list(names)
