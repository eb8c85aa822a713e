"""What a node has free, device by device, for the scheduler extender."""

from common.model.record import Record


class Supply(Record, frozen=True):
    """Of one resource, on the devices that serve, in the plugin's order."""

    units: tuple[int, ...]
    free: tuple[int, ...]
    needs_one_device: bool = False
    packs: bool = False
    # By the size of a set: how well the best free one is linked, in percent of the best there is.
    linked: dict[int, int] = {}


class Room(Record, frozen=True):
    supplies: dict[str, Supply] = {}
    pods: tuple[str, ...] = ()  # the UIDs in the ledger
