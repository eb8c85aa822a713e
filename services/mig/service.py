"""The worker's loop."""

import time

from common.config.pools_file import read_pools
from common.config.settings import Settings
from common.errors import NewerFormat, UserError
from common.model.allocation import LedgerState
from common.model.holds import Holds
from common.model.pools import Pool
from common.process.service import Service
from common.store import keys
from services.mig.resolve import resolve
from services.mig.state import WorkerState, state_file, with_holds

INPUT_KEYS = (keys.INVENTORY, keys.DEVICES, keys.LEDGER)
CONFIG = "config"  # the owner of holds that a change of config needs


def check(settings: Settings) -> None:
    """A bad config stops a first start. Later, the last good one serves."""
    if settings.config and not state_file(settings).path.exists():
        read_pools(settings.config)


def run(service: Service) -> None:
    service.loop(Worker(service).step, follow=INPUT_KEYS)


class Worker:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._file = state_file(service.settings)
        self._state = service.load(self._file) or WorkerState()
        self._pools = self._read_config()
        self._holds_changed = time.monotonic()

    def _read_config(self) -> tuple[Pool, ...] | None:
        path = self._service.settings.config
        try:
            return read_pools(path) if path else None
        except UserError as error:
            if self._state.pools is None or isinstance(error, NewerFormat):
                raise
            self._service.warning("config", f"{error}; the last good config is in use")
            return self._state.pools

    def step(self) -> None:
        view = self._service.store.read(*INPUT_KEYS)
        inventory, ledger = view[keys.INVENTORY], view[keys.LEDGER] or LedgerState()
        devices = view[keys.DEVICES]
        if inventory is None or not inventory.nodes.keys() <= devices.keys():
            return
        old = self._state
        confirmed = {hold.device for hold in old.holds if hold.id in ledger.confirmed_holds}
        pools = self._pools or (Pool(inventory.default_resource),)
        free = confirmed.difference(ledger.busy)
        applied, moving = resolve(pools, devices, inventory.epoch, old.applied, free)
        state = self._state = WorkerState(
            self._pools, applied, with_holds(old.holds, CONFIG, moving)
        )
        if state != old:
            self._holds_changed = time.monotonic()
        self._service.save(self._file, state)
        self._service.store.publish(
            keys.APPLIED.holding(applied),
            keys.HOLDS.holding(Holds(inventory.epoch.boot, self._holds_changed, state.holds)),
        )
