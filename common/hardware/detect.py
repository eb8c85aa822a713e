"""Choose the machine and the backend that the settings ask for."""

import ctypes
import functools
import os
from collections.abc import Collection, Iterator

from common.config.settings import Settings
from common.hardware.ascend import checkup as ascend_checkup
from common.hardware.ascend.backend import AscendBackend
from common.hardware.ascend.files import AscendTree
from common.hardware.backend import NPUS_BESIDE_GPUS, Backend, Mps
from common.hardware.host import Host
from common.hardware.nvidia import checkup
from common.hardware.nvidia.backend import NvidiaBackend
from common.hardware.nvidia.files import DriverTree
from common.hardware.nvidia.holders import find_mig_manager
from common.hardware.nvidia.mps import NvidiaMps
from common.hardware.runtime_config import RuntimeConfig
from common.hardware.simulator.library import SimulatedLibrary
from common.hardware.simulator.machine import Machine
from common.hardware.simulator.models import parse_simulation
from common.hardware.simulator.npu.library import SimulatedDcmi
from common.model.finding import Finding


def prepare_hardware(settings: Settings) -> None:
    """Build the simulated machine, if one is asked for and is not there yet."""
    if settings.simulate:
        Machine(settings.state_dir).ensure(parse_simulation(settings.simulate), settings.node_name)


def find_host(settings: Settings) -> Host:
    if settings.simulate:
        return Host(root=Machine(settings.state_dir).tree.root)
    return Host(mount=settings.host_root)


def find_vendors(settings: Settings) -> set[str]:
    """By their drivers' files."""
    found = {
        NvidiaBackend.vendor: _driver_tree(settings).is_present(),
        AscendBackend.vendor: AscendTree(find_host(settings)).is_present(),
    }
    return {vendor for vendor, is_present in found.items() if is_present}


def find_backends(settings: Settings, vendors: Collection[str] = ()) -> list[Backend]:
    """Of these vendors, or of those that are found. With none, it is NVIDIA's that is awaited."""
    vendors, backends = vendors or find_vendors(settings) or [NvidiaBackend.vendor], list[Backend]()
    machine = Machine(settings.state_dir) if settings.simulate else None
    if NvidiaBackend.vendor in vendors:
        load = functools.partial(SimulatedLibrary, machine) if machine else ctypes.CDLL
        domain = parse_simulation(settings.simulate).domain if settings.simulate else "nvidia.com"
        links = settings.state_dir / "driver"
        backends.append(NvidiaBackend(_driver_tree(settings), load, domain, links))
    if AscendBackend.vendor in vendors:
        load_dcmi = functools.partial(SimulatedDcmi, machine) if machine else load_globally
        tree, first_index = AscendTree(find_host(settings)), NPUS_BESIDE_GPUS if backends else 0
        backends.append(AscendBackend(tree, load_dcmi, settings, first_index))
    return backends


def load_globally(path: str) -> ctypes.CDLL:
    return ctypes.CDLL(path, os.RTLD_LAZY | os.RTLD_GLOBAL)


def find_mps(settings: Settings) -> Mps:
    return NvidiaMps(_driver_tree(settings), settings.state_dir / "mps", settings.mps_shm_dir)


def _driver_tree(settings: Settings) -> DriverTree:
    return DriverTree(find_host(settings), None if settings.simulate else settings.driver_root)


def examine_drivers(settings: Settings, runtime: RuntimeConfig) -> Iterator[Finding]:
    vendors = find_vendors(settings)
    if NvidiaBackend.vendor in vendors or not vendors:
        yield from checkup.examine(_driver_tree(settings), runtime, settings)
    if AscendBackend.vendor in vendors:
        yield from ascend_checkup.examine(AscendTree(find_host(settings)), runtime, settings)


def find_rival_manager(settings: Settings) -> str | None:
    return find_mig_manager(find_host(settings))
