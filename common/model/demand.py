"""What a pod asks for, and what a node shows the scheduler."""

from common.model.pods import PodName
from common.model.record import Record


class Request(Record, frozen=True):
    """Of one resource."""

    lasting: tuple[int, ...]  # by containers and sidecars
    init: int = 0  # the most that one plain init container asks for

    @property
    def total(self) -> int:
        return max(sum(self.lasting), self.init)


class Demand(Record, frozen=True):
    name: PodName
    uid: str
    requests: dict[str, Request]
    node: str | None = None
    phase: str = "Pending"
    messages: tuple[str, ...] = ()  # what Kubernetes itself says is wrong


class Candidate(Record, frozen=True):
    """A node, as it stands to one pod."""

    name: str
    allocatable: dict[str, int]
    objections: tuple[tuple[str, str], ...] = ()  # each a cause and its words
