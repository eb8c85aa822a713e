"""What a GPU or a MIG instance is doing now."""

import logging
from collections.abc import Callable
from typing import Any

import pynvml

from common.hardware.nvidia.calls import optional
from common.model.readings import DeviceProcess, Readings

log = logging.getLogger(__name__)

MIB = 1024 * 1024


def memory_of(handle: Any) -> Any:
    """Only the second version of the call tells the driver's reserve from what is used."""
    query = pynvml.nvmlDeviceGetMemoryInfo
    return optional(query, handle, pynvml.nvmlMemory_v2) or optional(query, handle)


def read_gpu(handle: Any) -> Readings:
    load = _sensor(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _sensor(pynvml.nvmlDeviceGetPowerUsage, handle)
    return Readings(
        memory_used_mib=_used_mib(handle),
        utilization_percent=load.gpu if load else None,
        temperature_celsius=_sensor(
            pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
        ),
        power_watts=None if milliwatts is None else milliwatts / 1000,
        processes=_processes(handle),
    )


def read_instance(handle: Any) -> Readings:
    return Readings(memory_used_mib=_used_mib(handle), processes=_processes(handle))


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


def _processes(handle: Any) -> tuple[DeviceProcess, ...] | None:
    # By version: on an older driver the plain names raise an error that is no NVMLError.
    compute = _sensor(pynvml.nvmlDeviceGetComputeRunningProcesses_v3, handle)
    if compute is None:
        return None
    graphics = _sensor(pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, handle) or []
    memory = {process.pid: process.usedGpuMemory for process in graphics + compute}
    return tuple(
        DeviceProcess(pid, None if used is None else used // MIB)
        for pid, used in sorted(memory.items())
    )
