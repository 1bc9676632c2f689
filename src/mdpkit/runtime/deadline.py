"""Give up on a computation that is only one of several worth trying."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_expired: ContextVar[Callable[[], bool] | None] = ContextVar("expired", default=None)


class OutOfTimeError(Exception):
    pass


@contextlib.contextmanager
def until(expired: Callable[[], bool]) -> Iterator[None]:
    token = _expired.set(expired)
    try:
        yield
    finally:
        _expired.reset(token)


def check_deadline() -> None:
    """Long loops call this at each turn. It does nothing outside `until`."""
    expired = _expired.get()
    if expired and expired():
        raise OutOfTimeError
