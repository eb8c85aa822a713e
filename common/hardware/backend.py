"""What the services need of a vendor, in one small protocol for each purpose."""

from collections.abc import Callable, Iterable, Sequence
from subprocess import Popen
from typing import Protocol

from common.hardware.host import Host
from common.hardware.kernel_log import LogDevice
from common.health.ports import Port
from common.health.stragglers import Pace
from common.model.device import (
    Device,
    DeviceAttributes,
    DeviceNode,
    DeviceTopology,
    FileMount,
    Runtime,
)
from common.model.diagnosis import Diagnosis, Level
from common.model.dra_sharing import TimeSlice
from common.model.health import Signal, Trouble
from common.model.logged import Logged
from common.model.mps import MpsShare
from common.model.partition import Partitioning
from common.model.readings import Readings
from common.model.record import Record
from common.placement.mig_steps import Step

NPUS_BESIDE_GPUS = 100  # the first index of NPUs on a node that has both
SWITCH = -1  # the index by which events name the switch


class DriverError(Exception):
    """A call failed. The trouble says what that means, and what to do."""

    def __init__(self, reason: str, next_action: str, signal: str | None = None) -> None:
        super().__init__(reason)
        self.trouble = Trouble(reason, next_action, signal)


class StaleLibrary(DriverError):
    """The library in this process does not match the driver, and cannot be unloaded."""


class InUse(DriverError):
    """Some process has the device open, which may be one that only watches it."""


class ModePending(DriverError):
    """The new mode is set, and takes effect only after what the trouble names."""


class HealthReadings(Record, frozen=True):
    """What one probe tells of a card's health, by signal. What it does not support is absent."""

    needs_recovery: bool | None = None  # the driver's own word, where it has one
    conditions: dict[str, str] = {}  # each with its detail, if it has any
    counters: dict[str, int] = {}  # a rise is an event
    gauges: dict[str, int] = {}  # a fall below the highest is a condition
    unread: frozenset[str] = frozenset()  # conditions of which the driver will not tell just now
    grave: frozenset[str] = frozenset()  # conditions that the driver itself calls severe
    network: dict[str, str] | None = None  # conditions of its own port, if it has one
    ports: dict[str, Port] | None = None  # the InfiniBand ports beside it, once they are read
    lanes: int | None = None  # of its PCIe link
    is_at_work: bool = False


class Card(Record, frozen=True):
    """What one probe found on one physical device."""

    devices: tuple[Device, ...]  # itself, then its instances
    nodes: dict[str, tuple[DeviceNode, ...]]
    readings: dict[str, Readings]
    signals: HealthReadings
    partitioning: Partitioning | None = None
    sends_signals: bool = True
    attributes: dict[str, DeviceAttributes] = {}
    topologies: dict[str, DeviceTopology] = {}
    is_stale: bool = False  # the kernel has other instances than this process's library shows
    pace: Pace | None = None


class DriverFiles(Record, frozen=True):
    """What every container needs of the driver, for CDI."""

    environment: tuple[str, ...]
    mounts: tuple[FileMount, ...]
    hooks: tuple[tuple[str, ...], ...]  # command lines, run on the host
    nodes: dict[str, tuple[DeviceNode, ...]] = {}  # by device, beside those that it always gets


class Driver(Protocol):
    """Opens a vendor's library.

    Unless it only reads files, a call of any protocol here may come from several threads, may hang,
    and raises DriverError.
    """

    vendor: str

    def driver_load(self) -> str:
        """A value that differs for each load of the driver. It only reads files."""

    def prepare(self) -> None:
        """Load the modules and make the device nodes that are lacking. Only the prober does."""

    def open(self) -> str:
        """Load the library, and return the driver's version."""


class CardReader(Protocol):
    """Lists and describes the cards of an open driver."""

    def indices(self) -> Sequence[int]:
        """The cards' indices. They may have gaps, and are unique among the node's vendors."""

    def inspect(self, index: int) -> Card:
        """Read one card, and register it for `next_signal`."""

    def links(self, devices: Sequence[Device]) -> dict[str, dict[str, int]]:
        """Score the connection between each pair of these physical devices."""


class HealthSource(Protocol):
    """Reports the faults that reading a card does not show, or would show late."""

    def listen(self) -> None:
        """Subscribe to the driver's events. The prober calls it once, before `next_signal`."""

    def next_signal(self, seconds: float) -> tuple[int, tuple[Signal, ...]] | None:
        """Wait for an event: a card's index and its signals, or none if it must be read again."""

    def switch_health(self) -> HealthReadings | None:
        """The health of the node's interconnect; None if it has none that reports any."""


class ContainerSupport(Protocol):
    """Says how a pod asks for a vendor's devices, and what its container needs in order to run."""

    vendor: str
    default_resource: str
    needs_list_strategy: bool  # whether the container runtime must be asked what it honours

    def runtime(self) -> Runtime:
        """How a container is given a device. It only reads files."""

    def driver_files(
        self, version: str, devices: Sequence[Device], runtime_host: Host
    ) -> DriverFiles:
        """The driver's part of a CDI spec. `runtime_host` is where the hooks will run."""


class Partitioner(Protocol):
    """Reads and changes a card's layout of MIG instances or vNPUs."""

    def partitioning(self, gpu: str) -> Partitioning:
        """Read one GPU without becoming a client of its events, which would block its reset."""

    def take_step(self, gpu: str, step: Step) -> None:
        """Change the hardware. Only the controller may, under confirmed holds."""


class Maintenance(Protocol):
    """What else the controller does with a card that no pod is using."""

    def hidden_faults(self, gpu: str) -> Sequence[str]:
        """Lasting conditions that the driver reports only while the card has no instance."""

    def set_exclusive(self, gpu: str, exclusive: bool) -> None:
        """Let only one process use the GPU, or any number. It lasts until the driver unloads."""

    def set_time_slice(self, gpu: str, interval: TimeSlice) -> None:
        """Set how long each process has the GPU before the next one's turn."""

    def reset(self, gpu: Device, group: Sequence[str], tell: Callable[[str], None]) -> None:
        """Call it before `open`, and while no other process has the library: either may block it.

        It returns once the whole group is back, and reports its progress at least once a minute.
        """


class Diagnostics(Protocol):
    """Tests a device by running work on it."""

    def diagnose(
        self, device: Device, level: Level, peers: Sequence[Device], tell: Callable[[str], None]
    ) -> Diagnosis:
        """Call it once in a process that ends afterwards; it needs no `open`. It may hang.

        `device` is a whole GPU or an instance. It copies to and from `peers`, which must be idle.
        It tells each step, and raises nothing: a test that cannot run says so in its outcome.
        """


class ProbedDriver(Driver, CardReader, HealthSource, Protocol):
    """A driver as the prober's threads use it."""


class ControlledDriver(Driver, Partitioner, Maintenance, Diagnostics, Protocol):
    """A driver as the controller's helper process uses it."""


class Backend(ProbedDriver, ControlledDriver, ContainerSupport, Protocol):
    """All that a vendor implements."""


class DriverLog(Protocol):
    """The kernel log, for a vendor whose driver writes its errors there."""

    vendor: str

    def open(self) -> LogDevice:
        """Raises OSError."""

    def read_line(self, line: str) -> Logged | None:
        """What the line says, if it is the driver's. It is given every line, in order."""

    def sensors(self, codes: Iterable[str]) -> dict[str, float]:
        """The readings that show a card's errors, which are given most important first."""

    def unreadable(self, error: OSError) -> Trouble: ...


class Mps(Protocol):
    """Control daemons, each named by its device's ID or by `daemon_name`. Raises DriverError."""

    def start(self, device: str) -> Popen[bytes]:
        """Return once the daemon answers."""

    def started(self) -> list[str]:
        """The daemons that were ever started, and not forgotten. Any of them may still run."""

    def probe(self, device: str) -> None:
        """Raise unless the daemon answers."""

    def limit(self, device: str, *shares: MpsShare) -> None:
        """Set a ceiling that no client can raise, from a share for each of its devices."""

    def quit(self, device: str) -> None:
        """The daemon takes no new client, and ends with its last."""

    def forget(self, device: str) -> None:
        """Remove the files of a daemon that has ended, and that no container still names."""

    def trim_logs(self, device: str) -> None: ...

    def client(self, device: str, share: MpsShare | None) -> tuple[dict[str, str], list[FileMount]]:
        """What a container needs. It touches no file."""
