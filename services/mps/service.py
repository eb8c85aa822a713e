"""The mps service's loop."""

import os
from pathlib import Path

from common.config.limits import require_socket_path
from common.config.settings import Settings
from common.hardware.locate import find_host, find_mps
from common.model.holds import Holds
from common.model.mps import MpsState, devices_of
from common.process.service import Service
from common.statefile import StateFile
from common.store import keys
from services.mps.daemon import Daemon
from services.mps.plan import Plan, Spec, may_have_clients, next_plan

INPUT_KEYS = (
    keys.INVENTORY,
    keys.DEVICES,
    keys.APPLIED,
    keys.HOLDS,
    keys.LEDGER,
    keys.PREPARED_CLAIMS,
    keys.PUBLISHED,
)


def check(settings: Settings) -> None:
    require_socket_path(settings.state_dir / "mps/12345678/pipe/control_privileged", "--state-dir")


def run(service: Service) -> None:
    _open_to_all(Path("/dev/shm"))
    service.loop(MpsManager(service).step, wake_on=INPUT_KEYS)


def _open_to_all(folder: Path) -> None:
    """The kubelet makes a host path for root alone, and clients run as anyone."""
    if folder.is_dir() and not folder.stat().st_mode & 0o002 and os.geteuid() == 0:
        folder.chmod(0o1777)


class MpsManager:
    """Runs an MPS daemon for each device that needs one, and publishes which of them serve."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._host = find_host(service.settings)
        self._mps = find_mps(service.settings)
        self._file = StateFile(service.settings.state_dir / "mps.json", Plan)
        self._plan = plan = service.load(self._file)
        self._holds: Holds | None = None
        found = plan.specs() if plan else {}
        self._daemons = {id: Daemon(id, service, self._mps, spec) for id, spec in found.items()}
        # The file may have been lost, or not written on a full disk.
        self._unplanned = set(self._mps.started()) - found.keys()

    def step(self) -> None:
        boot = self._host.boot_id()
        try:
            self._update_plan(boot)
        finally:  # without Redis too
            self._apply_plan(boot)
        daemons = [(id, d) for name, d in sorted(self._daemons.items()) for id in devices_of(name)]
        serving = tuple(id for id, daemon in daemons if daemon.serves)
        troubles = {id: daemon.trouble for id, daemon in daemons if daemon.trouble}
        claims = {id: d.claim for id, d in daemons if d.claim and id in serving}
        self._service.warning("mps", "; ".join(sorted(set(troubles.values()))) or None)
        self._service.store.publish(keys.MPS.holding(MpsState(boot, serving, troubles, claims)))

    def _update_plan(self, boot: str) -> None:
        view = self._service.store.read_current(*INPUT_KEYS)
        inventory, applied = view[keys.INVENTORY], view[keys.APPLIED]
        devices, holds, ledger = view[keys.DEVICES], view[keys.HOLDS], view[keys.LEDGER]
        if not (inventory and devices and applied and ledger and holds):
            return  # Redis was wiped, which is no reason to stop a daemon
        if holds.supersedes(self._holds, boot):
            self._holds = holds
            epoch, of_dra = inventory.epoch, (view[keys.PREPARED_CLAIMS], view[keys.PUBLISHED])
            self._plan = next_plan(self._plan, epoch, devices, applied, holds, ledger, *of_dra)
            self._service.save(self._file, self._plan)
            self._unplanned -= self._plan.specs().keys()
            used = {n for n in self._unplanned if may_have_clients(n, epoch, devices, ledger)}
            for name in self._unplanned - used:  # `_apply_plan` then stops it
                self._daemons[name] = Daemon(name, self._service, self._mps, Spec(epoch, ()))
            self._unplanned = used

    def _apply_plan(self, boot: str) -> None:
        wanted = self._plan.specs() if self._plan and self._plan.epoch.boot == boot else {}
        for id, daemon in list(self._daemons.items()):
            daemon.want(wanted.get(id))
            if daemon.is_over:
                del self._daemons[id]
        taken = {id for name in self._daemons for id in devices_of(name)}
        for name, spec in wanted.items():
            if taken.isdisjoint(devices_of(name)):  # a device has one daemon at a time
                self._daemons[name] = Daemon(name, self._service, self._mps, None)
                self._daemons[name].want(spec)
