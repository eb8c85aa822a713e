"""The readings that only metrics need."""

import time
from collections.abc import Iterator
from typing import Any

import pynvml

from common.hardware.nvidia.calls import field_values, sensor

SLOW_SECONDS = 15.0  # some of these calls take milliseconds
_MEMORY_TEMPERATURE = pynvml.NVML_FI_DEV_MEMORY_TEMP


class SlowSensors:
    def __init__(self) -> None:
        self._read: dict[str, tuple[float, dict[str, float]]] = {}

    def of(self, handle: Any, uuid: str) -> dict[str, float]:
        if uuid not in self._read or time.monotonic() - self._read[uuid][0] > SLOW_SECONDS:
            found = {name: value for name, value in _ask(handle) if value is not None}
            self._read[uuid] = time.monotonic(), found
        return self._read[uuid][1]


def _ask(handle: Any) -> Iterator[tuple[str, float | None]]:
    yield "sm_clock", sensor(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM)
    yield "memory_clock", sensor(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM)
    yield "energy", sensor(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
    yield "pcie_replays", sensor(pynvml.nvmlDeviceGetPcieReplayCounter, handle)
    yield "encoder", (sensor(pynvml.nvmlDeviceGetEncoderUtilization, handle) or [None])[0]
    yield "decoder", (sensor(pynvml.nvmlDeviceGetDecoderUtilization, handle) or [None])[0]
    fields = sensor(field_values, handle, [_MEMORY_TEMPERATURE]) or {}
    yield "memory_temperature", fields.get(_MEMORY_TEMPERATURE) or None  # 0: it has no such sensor
    if rows := sensor(pynvml.nvmlDeviceGetRemappedRows, handle):
        yield from (("rows_corrected", rows[0]), ("rows_uncorrected", rows[1]))
        yield "remap_failed", rows[3]
