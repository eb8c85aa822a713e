"""Choose the machine and the backend that the settings ask for."""

import ctypes
from collections.abc import Iterator

from common.config.settings import Settings
from common.hardware.backend import Backend, Mps
from common.hardware.host import Host
from common.hardware.nvidia import checkup
from common.hardware.nvidia.backend import NvidiaBackend
from common.hardware.nvidia.files import DriverTree
from common.hardware.nvidia.mps import NvidiaMps
from common.hardware.runtime_config import RuntimeConfig
from common.hardware.simulator.library import SimulatedLibrary
from common.hardware.simulator.machine import Machine
from common.hardware.simulator.models import parse_simulation
from common.model.finding import Finding


def prepare_hardware(settings: Settings) -> None:
    """Build the simulated machine, if one is asked for and is not there yet."""
    if settings.simulate:
        Machine(settings.state_dir).ensure(parse_simulation(settings.simulate), settings.node_name)


def find_host(settings: Settings) -> Host:
    if settings.simulate:
        return Host(root=Machine(settings.state_dir).tree.root)
    return Host(mount=settings.host_root)


def find_backend(settings: Settings) -> Backend:
    links = settings.state_dir / "driver"
    if not settings.simulate:
        return NvidiaBackend(_driver_tree(settings), ctypes.CDLL, "nvidia.com", links)
    machine = Machine(settings.state_dir)
    return NvidiaBackend(
        _driver_tree(settings),
        lambda path: SimulatedLibrary(machine, path),
        parse_simulation(settings.simulate).domain,
        links,
    )


def find_mps(settings: Settings) -> Mps:
    return NvidiaMps(_driver_tree(settings), settings.state_dir / "mps", settings.mps_shm_dir)


def _driver_tree(settings: Settings) -> DriverTree:
    return DriverTree(find_host(settings), None if settings.simulate else settings.driver_root)


def examine_drivers(settings: Settings, runtime: RuntimeConfig) -> Iterator[Finding]:
    yield from checkup.examine(_driver_tree(settings), runtime, settings)
