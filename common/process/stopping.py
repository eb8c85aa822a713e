"""Turn SIGTERM into an exit that runs the `finally` clauses, and that cannot get lost."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

REPEAT_SECONDS = 0.1


class Stopped(SystemExit):
    """SIGTERM came."""


@contextmanager
def exit_on_sigterm(status: int = 0) -> Iterator[None]:
    """For the main thread. It also takes SIGALRM.

    A handler's exception lands anywhere: Python drops it in a `__del__`, and a `finally` that
    fails replaces it. So it is raised again and again, except while it is being handled.
    """
    was_asked = False

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal was_asked
        was_asked = True
        signal.setitimer(signal.ITIMER_REAL, REPEAT_SECONDS, REPEAT_SECONDS)
        if not _is_cleaning_up():
            raise Stopped(status)

    def report_unless_stopped(dropped: "sys.UnraisableHookArgs") -> None:
        if not isinstance(dropped.exc_value, Stopped):
            report(dropped)

    report, sys.unraisablehook = sys.unraisablehook, report_unless_stopped
    handlers = {number: signal.signal(number, stop) for number in (signal.SIGALRM, signal.SIGTERM)}
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_IGN if was_asked else handler)
        sys.unraisablehook = report
    if was_asked:  # the block ended before the next repeat
        raise Stopped(status)


def _is_cleaning_up() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, Stopped):
        error = error.__context__
    return error is not None
