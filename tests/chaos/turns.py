"""The first node's faults strike what both share, so they wait while the second is judged."""

import fcntl
from contextlib import contextmanager

from common.process.locks import try_lock
from tests.support.waiting import wait_for

SECONDS = 600


class Turns:
    def __init__(self, folder, is_first):
        self._file, self._is_first = (folder / "turn.lock").open("a"), is_first
        if not is_first:
            self._take()

    @contextmanager
    def burst(self):
        self._take() if self._is_first else self._give()
        yield
        self._give() if self._is_first else self._take()

    def _take(self):
        wait_for("the other node", lambda: try_lock(self._file.fileno()), SECONDS)

    def _give(self):
        fcntl.flock(self._file, fcntl.LOCK_UN)
