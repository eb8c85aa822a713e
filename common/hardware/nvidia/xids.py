"""What XIDs and the driver's recovery actions mean."""

from common.model.health import Fault, Trouble

RESET = "reset the GPU, between `microgpu driver release` and `resume`"
REBOOT = "reboot the node"

# XIDs after which NVIDIA's catalog asks for a reset, a reboot or a repair. It does for 109 too,
# but a workload can cause that one, so there the driver's recovery action decides.
FATAL_XIDS = {
    46: ("GPU timeout", RESET),
    48: ("double-bit ECC error", RESET),
    54: ("auxiliary power is missing", "check the power cables, then reboot the node"),
    62: ("microcontroller halt", RESET),
    64: ("row remapping failed", "reset the GPU, and contact support"),
    74: ("NVLink error", RESET),
    79: ("the GPU fell off the bus", REBOOT),
    95: ("uncontained memory error", RESET),
    110: ("security fault", RESET),
    119: ("GSP firmware timeout", RESET),
    120: ("GSP error", RESET),
    136: ("link training failed", RESET),
    140: ("unrecovered ECC error", RESET),
    143: ("the GPU failed to initialise", RESET),
    155: ("NVLink software error", RESET),
    156: ("a resource was retired", RESET),
    158: ("fatal timeout", RESET),
}

# Values of the recovery-action field under which a GPU cannot take new work.
RECOVERY_ACTIONS = {
    1: Trouble("the driver asks for a GPU reset", RESET),
    2: Trouble("the driver asks for a reboot", REBOOT),
    4: Trouble("the driver asks for a drain and a GPU reset", RESET),
}


def fault_of(device: str, xid: int) -> Fault:
    if xid not in FATAL_XIDS:
        return Fault(device, False, Trouble(f"XID {xid}", "none; the GPU stays in service"))
    meaning, next_action = FATAL_XIDS[xid]
    return Fault(device, True, Trouble(f"XID {xid}: {meaning}", next_action))
