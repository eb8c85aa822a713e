"""What a device is doing. A value that cannot be read is None, never 0."""

from common.model.record import Record


class DeviceProcess(Record, frozen=True):
    pid: int
    memory_mib: int | None
    program: str | None = None  # None if the host's /proc does not show the process
    pod_uid: str | None = None
    is_mps_server: bool = False


class Readings(Record, frozen=True):
    memory_used_mib: int | None = None
    utilization_percent: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    processes: tuple[DeviceProcess, ...] | None = None
