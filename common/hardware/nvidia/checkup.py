"""Checks of NVIDIA's driver and toolkit. They read files, and never open the driver."""

from collections.abc import Iterator

from common.config.settings import Settings
from common.hardware.backend import DriverError
from common.hardware.nvidia.files import DriverTree
from common.hardware.runtime_config import RuntimeConfig, read_settings
from common.model.finding import Finding

_TOOLKIT_CONFIGS = (
    "usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml",
    "etc/nvidia-container-runtime/config.toml",
)
_BY_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged"
_BY_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"


def examine(tree: DriverTree, runtime: RuntimeConfig, settings: Settings) -> Iterator[Finding]:
    yield _driver(tree)
    ours, strategies = runtime.named_for("nvidia"), set(settings.list_strategies)
    if runtime.files and strategies <= {"envvar", "volume-mounts"}:
        yield _runtime(runtime, ours)
    if ours:
        yield _isolation(tree, strategies)


def _driver(tree: DriverTree) -> Finding:
    try:
        library = tree.library().name.partition(".so.")[2]
    except DriverError as error:
        return Finding("driver", "problem", error.trouble.reason, error.trouble.next_action)
    module = tree.host.read("sys/module/nvidia/version")
    if module is None:
        message = "the NVIDIA kernel module is not loaded"
        return Finding(
            "driver", "problem", message, "run `modprobe nvidia`, and see the kernel log"
        )
    if library not in (module, "1"):
        message = f"the driver's library is {library}, but its kernel module is {module}"
        return Finding("driver", "problem", message, "reload the driver, or reboot the node")
    return Finding("driver", "ok", f"NVIDIA {module} under {tree.root()}")


def _runtime(runtime: RuntimeConfig, ours: list[str]) -> Finding:
    if not ours:
        return Finding(
            "runtime",
            "problem",
            f"NVIDIA's runtime is not in {', '.join(runtime.files)}, so containers get no driver",
            "run `nvidia-ctk runtime configure --set-as-default`, or set CDI_ENABLED=true",
        )
    if runtime.default not in ours:
        return Finding(
            "runtime",
            "warning",
            f"NVIDIA's runtime is not the default, so a pod needs runtimeClassName: {ours[0]}",
            "give pods that, make it the default, or set CDI_ENABLED=true",
        )
    return Finding("runtime", "ok", f"{runtime.default} is the default runtime")


def _isolation(tree: DriverTree, strategies: set[str]) -> Finding:
    present = (name for name in _TOOLKIT_CONFIGS if tree.host.seen(tree.host.root / name).exists())
    name = next(present, _TOOLKIT_CONFIGS[-1])
    try:
        toolkit = read_settings(tree.host, name)
    except (OSError, ValueError) as error:
        return Finding("isolation", "problem", f"cannot read /{name}: {error}", "mend that file")
    closing = (
        f"in /{name} set {_BY_VARIABLE} = false and {_BY_MOUNTS} = true, "
        "and give the agent DEVICE_LIST_STRATEGY=volume-mounts or CDI_ENABLED=true"
    )
    accepted = {"envvar": toolkit.get(_BY_VARIABLE, True), "volume-mounts": toolkit.get(_BY_MOUNTS)}
    sent = {"volume-mounts"} if "volume-mounts" in strategies else strategies
    if strategies <= accepted.keys() and not any(accepted[way] for way in sent):
        message = f"the runtime ignores a device list given as {' and '.join(sent)}"
        return Finding("isolation", "problem", message, closing)
    if accepted["envvar"]:
        message = "any pod can take every GPU by setting NVIDIA_VISIBLE_DEVICES=all"
        return Finding("isolation", "warning", message, closing)
    return Finding("isolation", "ok", "an unprivileged pod cannot take GPUs by a variable")
