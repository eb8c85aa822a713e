"""Build Allocate's answer for one container."""

import hashlib
from collections.abc import Sequence
from typing import Any

from common.config.settings import Settings
from common.hardware.backend import Mps
from common.model.device import Device, Fitting, Inventory, cdi_kind
from common.model.mps import MpsShare
from services.plugin.refusals import Portion

_PLAIN = Fitting()


def short_name(resource: str) -> str:
    """A resource's name for sockets and annotation keys, which have tight limits on length."""
    return f"microgpu-{hashlib.sha256(resource.encode()).hexdigest()[:8]}"


class Handover:
    def __init__(self, settings: Settings, resource: str, mps: Mps) -> None:
        self._mps = mps
        self._strategies = frozenset(settings.list_strategies)
        self._by_index = settings.device_id_strategy == "index"
        self._cdi_prefix = settings.cdi_prefix
        self._annotation = f"cdi.k8s.io/{short_name(resource)}"
        self._uses_cdi = not self._strategies.isdisjoint(("cdi-cri", "cdi-annotations"))
        self._only_cdi = self._strategies.isdisjoint(("envvar", "volume-mounts"))
        self._passes_nodes = settings.pass_device_specs

    def fill(self, response: Any, devices: Sequence[Device], inventory: Inventory) -> None:
        for vendor in dict.fromkeys(device.vendor for device in devices):
            self._fill_runtime(response, [d for d in devices if d.vendor == vendor], inventory)
        if self._uses_cdi:
            self._fill_cdi(response, devices)

    def _fill_runtime(self, response: Any, devices: Sequence[Device], inventory: Inventory) -> None:
        if self._only_cdi:  # the specs have it all
            return
        runtime = inventory.runtime_of(devices[0].vendor)
        fittings = [inventory.fittings.get(device.id, _PLAIN) for device in devices]
        names = [
            fitting.name or (device.label if self._by_index else device.id)
            for device, fitting in zip(devices, fittings, strict=True)
        ]
        if "volume-mounts" in self._strategies and runtime.mount_folder:
            response.envs[runtime.visible_variable] = runtime.mount_folder
            for name in names:
                path = f"{runtime.mount_folder}/{name}"
                response.mounts.add(host_path="/dev/null", container_path=path)
        elif runtime.visible_variable:
            response.envs[runtime.visible_variable] = ",".join(names)
            for fitting in fittings:
                for name, value in fitting.environment.items():
                    response.envs[name] = value
        for mount in runtime.mounts:
            response.mounts.add(
                host_path=mount.host_path, container_path=mount.path, read_only=True
            )
        if not runtime.visible_variable or (self._passes_nodes and not runtime.gives_nodes):
            nodes = {node.path: node.host_path for node in runtime.shared_nodes}
            for device in devices:
                for node in inventory.nodes.get(device.id, ()):
                    nodes[node.path] = node.host_path
            add = response.devices.add
            for path, host_path in nodes.items():
                add(container_path=path, host_path=host_path, permissions="rw")

    def fill_none(self, response: Any, inventory: Inventory) -> None:
        """Not even what the image asks for by itself."""
        for runtime in (inventory.runtime, *inventory.other_runtimes.values()):
            if runtime.visible_variable:
                response.envs[runtime.visible_variable] = runtime.no_device

    def fill_shares(self, response: Any, portions: Sequence[Portion]) -> None:
        for (device, cut, terms, *_), units in portions:
            for name, value in terms.environment.items():
                response.envs[name] = value
            if not cut.needs_one_device:
                continue
            share = MpsShare.of(cut, len(units))
            response.envs["MICROGPU_MEMORY_MIB"] = str(share.memory_mib)
            if terms.gpushare_variables:
                # Allocate is not told of the pod, so the container's figure stands for it.
                figures = {"POD": len(units), "CONTAINER": len(units), "DEV": cut.units}
                for name, figure in (figures | {"IDX": device.minor or 0}).items():
                    response.envs[f"ALIYUN_COM_GPU_MEM_{name}"] = str(figure)
            if cut.mps:
                environment, mounts = self._mps.client(device.id, share)
                response.envs.update(environment)
                for mount in mounts:
                    response.mounts.add(host_path=mount.host_path, container_path=mount.path)

    def _fill_cdi(self, response: Any, devices: Sequence[Device]) -> None:
        names = [f"{cdi_kind(self._cdi_prefix, d.vendor)}={d.id}" for d in devices]
        if "cdi-annotations" in self._strategies:
            response.annotations[self._annotation] = ",".join(names)
        if "cdi-cri" in self._strategies:
            for name in names:
                response.cdi_devices.add(name=name)
