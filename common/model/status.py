"""How each service is, and how the node is as a whole."""

from common.model.advertised import ResourceCount
from common.model.holds import Hold
from common.model.record import Record
from common.model.units import Cut

NODE_SERVICES = ("plugin", "prober", "reclaimer", "mig", "reporter")


class ServiceReport(Record, frozen=True):
    pid: int
    beat: float  # on the node's monotonic clock, which a change of the date does not move
    restarts: int = 0
    problems: tuple[str, ...] = ()  # these keep the node from being ready
    warnings: tuple[str, ...] = ()


class ServiceState(Record, frozen=True):
    running: bool
    pid: int | None = None
    restarts: int = 0


class NodeStatus(Record, frozen=True):
    ready: bool
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    version: str = ""
    driver_version: str | None = None
    resources: dict[str, ResourceCount] = {}
    pools: dict[str, str] = {}  # device to resource
    cuts: dict[str, Cut] = {}  # of shared devices
    config: str | None = None
    withheld: dict[str, str] = {}  # device to the reason why no new pod can get it
    holds: tuple[Hold, ...] = ()
    services: dict[str, ServiceState] = {}
