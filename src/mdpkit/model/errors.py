"""The package's errors and warnings."""


class ModelError(ValueError):
    """A model, a policy or a file is not valid. The message names the place and the remedy."""


class UnknownLabelError(ModelError, KeyError):
    """The model has no such state or action."""

    __str__ = ValueError.__str__  # KeyError would put the message in quotes


class ToleranceError(ValueError):
    """float64 cannot certify the tolerance asked for; it can certify `reachable`."""

    def __init__(self, tol: float, reachable: float) -> None:
        super().__init__(tol, reachable)
        self.tol, self.reachable = tol, reachable

    def __str__(self) -> str:
        return (
            f"The smallest reachable tolerance is {self.reachable:g}: with this model's values and discount, "
            "float64 can certify no less. Ask for that, or leave the tolerance out."
        )


class ConvergenceWarning(RuntimeWarning):
    """A solve stopped short of its tolerance. Its bounds still hold."""
