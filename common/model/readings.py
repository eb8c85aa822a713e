"""What a device is doing. A value that cannot be read is None, never 0."""

from common.model.record import Record


class DeviceProcess(Record, frozen=True):
    pid: int
    memory_mib: int | None


class Readings(Record, frozen=True):
    memory_used_mib: int | None = None
    utilization_percent: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    processes: tuple[DeviceProcess, ...] | None = None
