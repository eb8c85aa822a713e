"""What the hardware is, and what a container needs in order to use it."""

from collections.abc import Mapping
from typing import Literal

from common.model.container_runtime import BY_VARIABLE, ListStrategy
from common.model.health import Health
from common.model.record import Amount, Count, Record

IMEX_CHANNEL = "NVIDIA_IMEX_CHANNELS=0"  # its name among a runtime's optional nodes


class Device(Record, frozen=True):
    """A GPU or an NPU, or an instance that one is partitioned into."""

    id: str
    vendor: str
    model: str
    index: int  # an instance has its parent's
    memory_mib: Count
    reserved_mib: Count = 0
    numa_node: int | None = None
    pci_address: str | None = None
    minor: int | None = None
    partitioned: bool = False  # only its instances can run work
    parent: str | None = None
    profile: str | None = None
    instance_index: int | None = None
    placement: tuple[int, int] | None = None  # first memory slice, and how many
    mps_clients: int = 0  # how many clients one MPS daemon serves on it
    fraction: Amount = 1.0  # of its GPU's compute
    cores: int = 0  # of an NPU that can be split by them
    kind: str = "GPU"  # what people call its sort
    # How several pods may use it. `alone`: they may not, and its container can have no other.
    sharing: Literal["any", "replicas", "none", "alone"] = "any"

    @property
    def title(self) -> str:
        return f"{self.kind} {self.label}"

    @property
    def label(self) -> str:
        """What people call it: `3`, or `3:1` for an instance."""
        return str(self.index) if self.parent is None else f"{self.index}:{self.instance_index}"

    @property
    def position(self) -> tuple[int, int]:
        """Sorts GPUs by index, each before its instances."""
        return self.index, -1 if self.instance_index is None else self.instance_index


DeviceAttributes = dict[str, str]  # facts that only a vendor's labels and metrics need


def family(device_id: str, devices: Mapping[str, Device]) -> set[str]:
    """A device and its children: all that a fault or a hold on it reaches."""
    return {device_id} | {child.id for child in devices.values() if child.parent == device_id}


def cdi_kind(prefix: str, vendor: str) -> str:
    """What stands before the `=` in a device's CDI name."""
    return f"{prefix}/{vendor}"


class DeviceNode(Record, frozen=True):
    """A file under /dev that a container gets."""

    path: str  # in the container
    host_path: str


class FileMount(Record, frozen=True):
    """A file or a folder of the host's that is mounted into a container."""

    host_path: str
    path: str


class ResetBudget(Record, frozen=True):
    """How many automatic resets a device may have within so many seconds."""

    times: int
    seconds: float
    idle_seconds: float = 0  # before each


class DeviceTopology(Record, frozen=True, omit_defaults=True):
    """How a device sits in its machine, where its vendor has rules for that."""

    name: str | None = None  # by which its runtime knows it, if not its ID
    environment: dict[str, str] = {}  # that its runtime needs with it
    ring: str | None = None  # a container's devices should be of one
    ring_order: dict[int, tuple[int, ...]] = {}  # by request: free counts of rings, best first
    mirrors: bool = False  # a request for more than a ring takes the same places in each
    reset_group: str | None = None  # a reset reaches them all
    reset_budget: ResetBudget | None = None


class Runtime(Record, frozen=True):
    """How a vendor's container runtime is told which devices to give."""

    visible_variable: str  # empty without such a runtime: the container gets nodes and mounts
    mount_folder: str  # empty if it takes only the variable
    shared_nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[FileMount, ...] = ()
    gives_nodes: bool = False  # so that we must not
    no_device: str = "void"
    # By the variable with which a pool asks for them, as in `NVIDIA_GDS=enabled`.
    optional_nodes: dict[str, tuple[DeviceNode, ...]] = {}
    strategy: ListStrategy = ListStrategy(BY_VARIABLE)  # unless the settings give one


class Epoch(Record, frozen=True):
    """One load of the driver in one boot. Hardware layouts do not outlive it."""

    boot: str
    driver_load: str

    @property
    def loads(self) -> list[str]:
        """One for each of the node's vendors."""
        return self.driver_load.split("+")


_STORED_AS = {"hardware_changed": "recut", "health_actions": "remedies", "topologies": "fittings"}


class Inventory(Record, frozen=True, rename=_STORED_AS):
    """What the prober knows beside the public `devices` and `health`."""

    epoch: Epoch
    default_resource: str  # this and the runtime are the first vendor's
    runtime: Runtime
    driver_version: str | None = None
    lease: str | None = None  # the lease for which the prober has closed the library
    hardware_changed: float = 0.0  # the controller's last change that has been probed since
    health_actions: tuple[str, ...] = ()  # IDs of those that have been applied
    nodes: dict[str, tuple[DeviceNode, ...]] = {}
    unprepared: dict[str, str] = {}  # devices that no container could start with, and why
    links: dict[str, dict[str, int]] = {}  # a higher score is a better connection
    other_runtimes: dict[str, Runtime] = {}  # by vendor
    topologies: dict[str, DeviceTopology] = {}
    switch: Health | None = None  # of the node's interconnect, if it has one that tells
    # Indices of the cards that have never answered. Any device that is not listed may be theirs.
    unidentified: tuple[int, ...] = ()
    redis_run: str = ""  # the run of Redis that it was written to

    def runtime_of(self, vendor: str) -> Runtime:
        return self.other_runtimes.get(vendor, self.runtime)

    def all_nodes(self) -> list[DeviceNode]:
        groups = list(self.nodes.values())
        for runtime in (self.runtime, *self.other_runtimes.values()):
            groups += [runtime.shared_nodes, *runtime.optional_nodes.values()]
        return [node for nodes in groups for node in nodes]

    def reset_with(self, device: str) -> list[str]:
        """The device, and all that its reset reaches."""
        group = self.topologies.get(device, DeviceTopology()).reset_group
        mates = (id for id, other in self.topologies.items() if other.reset_group == group)
        return list(dict.fromkeys([device, *mates])) if group else [device]
