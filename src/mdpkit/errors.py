"""The package's errors and warnings."""

import contextlib
import os
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)
_GALLERY = str(Path(__file__).parent / "gallery")

# How a message names an argument. Users' own text is quoted, as by !r, and so is never taken for a name.
_QUOTED = r"""(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_KEYWORD = r'(?<!\S)(?P<keyword>\w+)=(?:True|"(?P<value>\w+)")?(?=[ .,;]|$)'  # terminal=, or layout="sas"
_SUBJECT = r"(?:^|(?<=^Stopped by ))(?P<subject>\w+)(?= must | is | does | after )"  # max_iter must be ...
_MENTION = re.compile(f"{_QUOTED}|{_KEYWORD}|{_SUBJECT}")


class ModelError(ValueError):
    """A model, a policy or a file is not valid. The message names the place and the remedy."""


class UnknownLabelError(ModelError, KeyError):
    """The model has no such state or action."""

    __str__ = ValueError.__str__  # KeyError would put the message in quotes


class TooLargeError(ModelError):
    """A model has too many states, or does not fit in memory."""


class NoValueError(ModelError):
    """Some states have no finite total, or the states have no one long-run average."""


class DeviceError(RuntimeError):
    """A GPU is missing, cannot hold or run the model, or gave another answer than the CPU."""

    @classmethod
    def no_room(cls, size: float | None = None, free: float = 0) -> "DeviceError":
        """The error for a model that takes `size` bytes, where `free` are to be had."""
        figures = "" if size is None else f": it takes about {size / 1e9:.3g} GB, and {free / 1e9:.3g} GB is free"
        return cls(f"The model does not fit in the GPU's memory{figures}. Make it smaller, or leave out device=.")


class UnboundedError(ValueError):
    """A linear program is unbounded. The constraints of `states` would help.

    Args:
        message: What was found, and the remedy.
        states: The states whose constraints would bound the program.
    """

    def __init__(self, message: str, states: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.states = list(states)


class ToleranceError(ValueError):
    """float64 cannot certify the tolerance asked for; it can certify `reachable`.

    Args:
        tol: The tolerance that was asked for.
        reachable: The smallest tolerance that can be certified.
    """

    def __init__(self, tol: float, reachable: float) -> None:
        super().__init__(tol, reachable)
        self.tol = tol
        self.reachable = reachable

    def __str__(self) -> str:
        return (
            f"The smallest reachable tolerance is {self.reachable:g}: with this model's values and discount, "
            "float64 can certify no less. Ask for that, or leave the tolerance out."
        )


class SlowModelWarning(RuntimeWarning):
    """A large model cannot be compiled. The message names the line that stands in the way."""


class UnseenWarning(RuntimeWarning):
    """The samples reach a state in which no action was ever tried."""


class ConvergenceWarning(RuntimeWarning):
    """A solve stopped short of its tolerance. Its bounds still hold."""


def with_arguments_spelt(message: str, spelling: Mapping[str, str]) -> str:
    """The message for another interface, such as the command line. `spelling` gives its name for each argument."""

    def spelt(mention: re.Match[str]) -> str:
        name = mention["keyword"] or mention["subject"]
        if name not in spelling:
            return mention[0]
        return f"{spelling[name]} {mention['value']}" if mention["value"] else spelling[name]

    return _MENTION.sub(spelt, message)


def is_users_file(path: str) -> bool:
    """Whether a message may point at a line of it. The gallery's models count as a user's."""
    return not path.startswith(_PACKAGE + os.sep) or path.startswith(_GALLERY)


@contextlib.contextmanager
def blaming(place: str) -> Iterator[None]:
    """Report whatever the user's code raises as an error of the model at `place`."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
        line = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise ModelError(f"{place}: {type(error).__name__}: {error}{line}.") from error
