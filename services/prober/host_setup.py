"""Keep the files that a container runtime needs: CDI specs and /dev/char links."""

import time
from collections.abc import Mapping, Sequence

from common.hardware.backend import Backend, DriverError
from common.hardware.cdi import build_spec, spec_path
from common.hardware.dev_char import keep_dev_char_links
from common.hardware.host import Host
from common.model.device import Device, Inventory, cdi_kind
from common.process.service import Service
from common.statefile import write_atomically

CHECK_SECONDS = 10.0  # someone may remove the files, or install the toolkit


class HostSetup:
    def __init__(self, service: Service, backends: Sequence[Backend], host: Host) -> None:
        self._service = service
        self._backends = backends
        self._host = host
        self._done_for: tuple[Mapping[str, Device], Inventory] | None = None
        self._done_at = 0.0
        self._in_spec: set[str] = set()
        self._without_spec: list[str] = []

    def keep(
        self, devices: Mapping[str, Device], inventory: Inventory, versions: Mapping[str, str]
    ) -> dict[str, str]:
        """Bring the files up to date, and return the devices that lack theirs, with the reason."""
        now = time.monotonic()
        if self._done_for != (devices, inventory) or now - self._done_at > CHECK_SECONDS:
            self._done_for, self._done_at = (devices, inventory), now
            self._link(inventory)
            if self._service.settings.writes_cdi and devices and versions:
                for backend in (
                    backend for backend in self._backends if backend.vendor in versions
                ):
                    own = {id: d for id, d in devices.items() if d.vendor == backend.vendor}
                    self._write_spec(backend, own, inventory, versions[backend.vendor])
                self._without_spec = [id for id in devices if id not in self._in_spec]
        return dict.fromkeys(self._without_spec, "its CDI spec cannot be written")

    def _link(self, inventory: Inventory) -> None:
        trouble = None
        try:
            keep_dev_char_links(inventory.all_nodes(), self._host)
        except OSError as error:
            trouble = (
                f"cannot link {error.filename2 or error.filename}: {error.strerror}; "
                "a systemd reload may cut containers off their GPUs; run the agent as root"
            )
        self._service.warning("dev-char", trouble)

    def _write_spec(
        self, backend: Backend, devices: Mapping[str, Device], inventory: Inventory, version: str
    ) -> None:
        if not devices:
            return
        settings, trouble = self._service.settings, None
        kind = cdi_kind(settings.cdi_prefix, backend.vendor)
        path = spec_path(settings.cdi_dir, kind)
        try:
            files = backend.driver_files(version)
            spec = build_spec(kind, devices, inventory, files, self._host)
            if not path.exists() or path.read_bytes() != spec:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, spec)
            self._in_spec = {id for id in self._in_spec if id in inventory.nodes} | set(devices)
        except (OSError, DriverError) as error:
            trouble = f"cannot write the CDI spec {path}: {error}"
        self._service.problem(f"cdi {backend.vendor}", trouble)
