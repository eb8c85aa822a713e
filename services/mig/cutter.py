"""Make changes in a short-lived process, so that the worker never holds or hangs in the driver.

The worker writes one request to its input. It answers with a line for each step, then the outcome.
"""

import os
import select
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from common.config.settings import Settings
from common.errors import UserError
from common.hardware.backend import Backend, DriverError
from common.hardware.detect import find_backend
from common.model.partition import Layout
from common.model.record import Record
from common.process.lifetime import die_with, set_process_name
from common.process.locks import become_only
from services.mig.layouts.change import Outcome, carry_out, undo
from services.mig.layouts.records import Change

RESET_SECONDS = 60.0  # beyond the driver's time-out, since a change of mode resets the GPU
_PATHS = ("state_dir", "host_root", "driver_root")


class SetLayouts(Record, frozen=True, tag=True):
    changes: dict[str, Change]
    undo_because: str | None


class SetModes(Record, frozen=True, tag=True):
    exclusive: dict[str, bool]  # by GPU


class Reset(Record, frozen=True, tag=True):
    gpu: str
    layout: Layout
    keeps_layout: bool


Work = SetLayouts | SetModes | Reset


class _Request(Record, frozen=True):
    simulate: str | None
    paths: dict[str, str]
    work: Work


class CutterLost(Exception):
    """It died or hung, and the hardware may be half changed."""


class Cutter:
    """Start it early: it does its imports while the holds are being confirmed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def run(self, work: Work, tell: Callable[[str], None]) -> Outcome:
        settings, process = self._settings, self._process
        assert process.stdin and process.stdout
        paths = {name: str(path) for name in _PATHS if (path := getattr(settings, name))}
        request = _Request(settings.simulate, paths, work)
        patience = settings.driver_timeout + RESET_SECONDS
        try:
            process.stdin.write(msgspec.json.encode(request) + b"\n")
        except BrokenPipeError as error:
            raise CutterLost("the process that makes changes could not start") from error
        while select.select([process.stdout], [], [], patience)[0]:
            if not (line := process.stdout.readline()).endswith(b"\n"):
                raise CutterLost("the process that makes changes died")
            news = msgspec.json.decode(line, type=str | Outcome)
            if isinstance(news, Outcome):
                return news
            tell(news)
        raise CutterLost(f"a driver call did not return in {patience:g} s")

    def close(self) -> None:
        self._process.kill()
        try:
            self._process.communicate(timeout=2)
        except subprocess.TimeoutExpired:
            self._process.returncode = -1  # stuck in the driver; its lock keeps a successor out


def _say(news: str | Outcome) -> None:
    os.write(1, msgspec.json.encode(news) + b"\n")


def _serve(request: _Request) -> Outcome:
    paths: dict[str, Any] = {name: Path(path) for name, path in request.paths.items()}
    settings = Settings(simulate=request.simulate, **paths)
    become_only("cutter", settings.state_dir)
    backend = find_backend(settings)
    work = request.work
    if isinstance(work, Reset):
        return _reset(backend, work)
    backend.open()
    if isinstance(work, SetModes):
        return _set_modes(backend, work)
    if work.undo_because:
        return undo(backend, work.changes, work.undo_because, _say)
    return carry_out(backend, work.changes, _say)


def _reset(backend: Backend, work: Reset) -> Outcome:
    try:
        backend.reset(work.gpu)
    except DriverError as error:
        return Outcome("undone", str(error.trouble))
    _say("restore")
    backend.open()
    if not work.keeps_layout:
        return Outcome("changed")
    change = Change(backend.partitioning(work.gpu).layout, work.layout, spared=())
    outcome = carry_out(backend, {work.gpu: change}, _say)
    return outcome if outcome.kind == "changed" else Outcome("stuck", outcome.reason)


def _set_modes(backend: Backend, work: SetModes) -> Outcome:
    outcome = Outcome("changed")
    for gpu, exclusive in work.exclusive.items():
        try:
            backend.set_exclusive(gpu, exclusive)
        except DriverError as error:  # go on: one bad GPU must not keep the others out
            outcome = Outcome("stuck", str(error.trouble))
    return outcome


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    set_process_name("mgpu-cutter")
    try:
        _say(_serve(msgspec.json.decode(sys.stdin.buffer.readline(), type=_Request)))
    except (DriverError, UserError) as failure:
        _say(Outcome("stuck", f"cannot open the driver: {failure}"))
