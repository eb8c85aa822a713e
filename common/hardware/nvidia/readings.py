"""What a GPU or a MIG instance is doing now."""

import logging
from collections.abc import Callable
from typing import Any

import pynvml

from common.hardware.host import Host
from common.hardware.nvidia.calls import optional
from common.hardware.processes import identify
from common.model.readings import DeviceProcess, Readings

log = logging.getLogger(__name__)

MIB = 1024 * 1024
_MPS_SERVER = "nvidia-cuda-mps"  # /proc keeps 15 bytes of a name


def memory_of(handle: Any) -> Any:
    """Only the second version of the call tells the driver's reserve from what is used."""
    query = pynvml.nvmlDeviceGetMemoryInfo
    return optional(query, handle, pynvml.nvmlMemory_v2) or optional(query, handle)


def read_gpu(handle: Any, host: Host) -> Readings:
    load = _sensor(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _sensor(pynvml.nvmlDeviceGetPowerUsage, handle)
    return Readings(
        memory_used_mib=_used_mib(handle),
        utilization_percent=load.gpu if load else None,
        temperature_celsius=_sensor(
            pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
        ),
        power_watts=None if milliwatts is None else milliwatts / 1000,
        processes=_processes(handle, host),
    )


def read_instance(handle: Any, host: Host) -> Readings:
    return Readings(memory_used_mib=_used_mib(handle), processes=_processes(handle, host))


def _sensor(call: Callable[..., Any], *arguments: Any) -> Any:
    """A reading that fails is absent. It says nothing of the card's health."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        log.debug("%s: %s", call.__name__, error)
        return None


def _used_mib(handle: Any) -> int | None:
    memory = _sensor(memory_of, handle)
    return memory.used // MIB if memory else None


def _processes(handle: Any, host: Host) -> tuple[DeviceProcess, ...] | None:
    # By version: on an older driver the plain names raise an error that is no NVMLError.
    compute = _sensor(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    if compute is None:
        return None
    graphics = _sensor(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle) or []
    memory = {process.pid: process.usedGpuMemory for process in graphics + compute}
    return tuple(_process(pid, used, host) for pid, used in sorted(memory.items()))


def _process(pid: int, used: int | None, host: Host) -> DeviceProcess:
    program, pod_uid = identify(host, pid)
    mib = None if used is None else used // MIB
    return DeviceProcess(pid, mib, program, pod_uid, is_mps_server=program == _MPS_SERVER)
