"""Whether a device can be trusted with new work, and why not."""

from datetime import datetime
from typing import Literal

from common.model.record import Record


class Health(Record, frozen=True):
    state: Literal["healthy", "unhealthy"]
    since: datetime
    reason: str = ""
    next_action: str = ""

    @property
    def serves(self) -> bool:
        return self.state == "healthy"


class Trouble(Record, frozen=True):
    """A cause and its remedy, in an operator's words."""

    reason: str
    next_action: str
    needs_recovery: bool = False  # the driver itself says that a reset or a reboot is due

    def __str__(self) -> str:
        return f"{self.reason}; {self.next_action}"


class Fault(Record, frozen=True):
    """An error that the driver announced."""

    device: str
    fatal: bool
    trouble: Trouble
