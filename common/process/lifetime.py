"""Tie a process's life to its parent's, and its threads' lives to its own."""

import ctypes
import logging
import os
import signal
import threading

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_libc = ctypes.CDLL(None)


def die_with(parent: int) -> None:
    """Call in a new child: the kernel then kills it when `parent` ends, even by SIGKILL."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it ended before the call above
        os._exit(1)


def set_process_name(name: str) -> None:
    """What `ps -o comm` and `top` show. Linux keeps 15 bytes."""
    _libc.prctl(_PR_SET_NAME, name.encode())


def exit_when_a_thread_fails() -> None:
    """A service that lost a thread would look alive and do half its job; a restart mends it."""

    def fail(failure: threading.ExceptHookArgs) -> None:
        log.critical("a thread failed", exc_info=failure.exc_value)
        os._exit(1)

    threading.excepthook = fail
