"""Huawei's fault levels as rules, and the few rules that hold without Huawei's files."""

from msgspec.structs import replace

from common.health.rule import DAY, MINUTE, Rule
from common.model.health import Escalation

NPU, SWITCH = "npu-", "switch-"
GRAVE = "-grave"  # ends the signal of a severe fault that has no rule of its own
MOST_L2_PORTS = 16


def fault_signal(code: str) -> str:
    return NPU + code.lower().zfill(8)


def switch_signal(code: str) -> str:
    return SWITCH + code.lower()


DROPPED, LINK_DOWN, RESET_DONE = map(fault_signal, ("40F84E00", "81078603", "8C2FA009"))
L2_PORTS, UNLISTED_SWITCH = f"{SWITCH}l2-ports", f"{SWITCH}unlisted"

_WHEN_IDLE = "let its pods finish, then run `microgpu reset`"
_EXAMINE = "have it examined; it returns if the fault passes"
# Least severe first. A fault ends when the driver takes it back, so none has a quiet period.
LEVEL_RULES = {
    "NotHandleFault": Rule("ignore", "harmless", quiet=0),
    "SubHealthFault": Rule("degraded", "the chip is impaired", quiet=0),
    "RestartRequest": Rule("finish", "requests fail", _WHEN_IDLE, quiet=0, wants_reset=True),
    "RestartBusiness": Rule("reset", "its workload must restart", quiet=0),
    "FreeRestartNPU": Rule("finish", "it needs a reset", _WHEN_IDLE, quiet=0, wants_reset=True),
    "RestartNPU": Rule("reset", "it needs a reset now", quiet=0),
    "PreSeparateNPU": Rule("finish", "it must take no more work", _EXAMINE, quiet=0),
    "SeparateNPU": Rule("reboot", "no reset mends it", _EXAMINE, quiet=0),
    "ManuallySeparateNPU": Rule("isolated", "it must stay out until released"),
}
LEVEL_RULES = {level: replace(rule, level=level) for level, rule in LEVEL_RULES.items()}
UNLISTED = Rule("ignore", "a mild fault that has no rule", quiet=0)
UNLISTED_GRAVE = replace(LEVEL_RULES["SeparateNPU"], meaning="a severe fault that has no rule")
ASCEND_DEFAULTS = {
    DROPPED: Rule("reset", "the card has dropped off", quiet=0),
    LINK_DOWN: Rule(
        "finish",
        "its RoCE link is down",
        "check the cable and the switch port",
        after=20,
        quiet=MINUTE,
        repeats=Escalation("reboot", DAY, 5, release=2 * DAY),
    ),
    L2_PORTS: Rule(
        "reboot", f"{MOST_L2_PORTS} L2 ports of one switch chip fail", _EXAMINE, quiet=0
    ),
}
