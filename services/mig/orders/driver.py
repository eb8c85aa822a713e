"""Release the driver for an upgrade, and take it up again."""

from collections.abc import Mapping

from msgspec.structs import replace

from common.model.orders import Order
from common.model.record import utc_now
from services.mig.desk import Scene
from services.mig.orders.pods import pods_on
from services.mig.orders.progress import OrderEnded, Progress
from services.mig.state import WorkerState

DRIVER = "driver"  # the owner of these holds
BY_ORDER, BY_LABEL = "order", "label"
# The GPU Operator pauses these components before it unloads the driver, and we stand in for them.
PAUSE_LABELS = tuple(
    f"nvidia.com/gpu.deploy.{component}"
    for component in ("device-plugin", "gpu-feature-discovery", "dcgm-exporter", "client")
)


def with_release(state: WorkerState, source: str, reason: str | None) -> WorkerState:
    """Add one reason to keep the driver released, or with None drop it."""
    releases = {name: why for name, why in state.releases.items() if name != source}
    releases |= {source: reason} if reason else {}
    lease = (state.lease or utc_now().isoformat()) if releases else None
    return replace(state, releases=releases, lease=lease)


def follow_labels(state: WorkerState, labels: Mapping[str, str]) -> WorkerState:
    paused = (
        f"{key}={labels[key]}" for key in PAUSE_LABELS if "paused-for-" in labels.get(key, "")
    )
    label = next(paused, None)
    return with_release(state, BY_LABEL, label and f"the driver is released for the label {label}")


def hold_all_while_released(state: WorkerState, scene: Scene) -> WorkerState:
    gpus = [id for id, device in scene.devices.items() if state.releases and not device.parent]
    return state.with_holds(DRIVER, dict.fromkeys(gpus, "; ".join(state.releases.values())))


def begin_release(order: Order, state: WorkerState, scene: Scene) -> WorkerState:
    why = order.arguments["reason"]
    reason = f"the driver is released by {order.author}" + (f": {why}" if why else "")
    return hold_all_while_released(with_release(state, BY_ORDER, reason), scene)


def begin_resume(order: Order, state: WorkerState, scene: Scene) -> WorkerState:
    return hold_all_while_released(with_release(state, BY_ORDER, None), scene)


def follow_release(progress: Progress) -> str:
    def lacking() -> str | None:
        state, scene = progress.desk.state, progress.scene
        if BY_ORDER not in state.releases:
            raise OrderEnded("a later order resumed the driver", "cancelled")
        if any(h.id not in scene.advertised.holds_seen for h in state.holds_of(DRIVER).values()):
            return "the plugin to withdraw every GPU"
        return None if scene.inventory.lease == state.lease else "the prober to close the library"

    progress.step("release")
    progress.wait(lacking)
    users = ", ".join(map(str, pods_on(progress.scene.devices.keys(), progress.scene)))
    rest = f"; these pods may still keep the driver busy: {users}" if users else ""
    return f"every GPU is withdrawn, and microgpu has closed the driver{rest}"


def follow_resume(progress: Progress) -> str:
    def lacking() -> str | None:
        releases, scene = progress.desk.state.releases, progress.scene
        if BY_ORDER in releases:
            raise OrderEnded("a later order released the driver again", "cancelled")
        if BY_LABEL in releases:
            raise OrderEnded(f"{releases[BY_LABEL]}; it resumes when that label changes")
        if scene.inventory.lease or not scene.inventory.driver_version:
            return "the prober to open the driver; `microgpu status` says more"
        held = any(f"/{DRIVER}/" in hold for hold in scene.advertised.holds_seen)
        return "the plugin to offer the GPUs" if held else None

    progress.step("resume")
    progress.wait(lacking)
    return f"driver {progress.scene.inventory.driver_version} is in use again"
