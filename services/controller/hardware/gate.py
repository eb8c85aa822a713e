"""The one way to the hardware: every precondition is here, and only this runs the helper.

A job locks its GPUs, by its entry in the journal, so jobs for other GPUs hold, drain and wait
beside it. The driver calls themselves take turns across the node: a second helper, with the driver
open, would block the first one's reset. A diagnosis takes no such turn, since it opens only its
own devices.
"""

import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Literal, NamedTuple

from common.hardware.detect import log_position
from common.model.diagnosis import Diagnosis
from common.model.holds import DRIVER, Hold
from services.controller.hardware.conflicts import ConflictDetector
from services.controller.hardware.helper import (
    HardwareHelper,
    HelperHung,
    HelperLost,
    diagnosis_is_running,
    helper_is_running,
)
from services.controller.hardware.operations import (
    CutInstances,
    Diagnose,
    Operation,
    Outcome,
    ResetDevice,
    SetLayouts,
)
from services.controller.snapshot import NodeSnapshot
from services.controller.state.journal import JobEnded
from services.controller.state.store import PROBER_SECONDS, Edit, StateStore

Kind = Literal[
    "repartition",
    "reset",
    "compute mode",
    "dynamic vNPU",
    "cut",
    "persistence",
    "time slice",
    "diagnosis",
]

TESTS_AT_ONCE = 2  # each has a CUDA context in the memory of the agent's container
_CUTS = "cuts on demand"  # as a holder of the lease, beside jobs


class Intent(NamedTuple):
    """A change that a job or a reconciler wants to make to the hardware."""

    kind: Kind
    gpus: Collection[str] = ()
    job_id: str = ""
    waits: bool = True  # otherwise the job is refused beside a rival
    holds: Sequence[Sequence[Hold]] = ()  # on the devices that it ends, in groups judged together


def not_yet_free(
    holds: Sequence[Hold], snapshot: NodeSnapshot, needs_confirming: bool = True
) -> str | None:
    """What stands between these holds and the certainty that no pod has their devices."""
    devices = snapshot.reach_of(holds)
    if users := snapshot.pod_names(devices):
        return f"{users} to end"
    if claims := snapshot.podless_claims_on(devices):
        return f"the kubelet to unprepare {claims}, which no pod has"
    silent, listed = snapshot.inventory.unidentified, snapshot.devices.keys()
    if silent and devices - listed and set(snapshot.ledger.busy) - listed:  # maybe its instances
        return f"GPU {silent[0]} to answer, since pods may be on it"
    if needs_confirming and any(hold.id not in snapshot.ledger.confirmed_holds for hold in holds):
        return "the kubelet to confirm the hold"
    known = snapshot.ledger_knows(devices & snapshot.devices.keys())
    if devices and not (known and devices.isdisjoint(snapshot.ledger.busy)):
        return "the kubelet to tell who has the device"
    return None


class HardwareGate:
    """Says what a change of the hardware must wait for, and makes it once nothing is left.

    A job calls `begin` until its change is journalled, and then `reset`, `change_layouts` or
    `diagnose`. After a crash the first two finish what the journal says, whatever has happened
    since. A reconciler calls `start` or `start_cuts`.
    """

    def __init__(self, store: StateStore) -> None:
        self.hardware_changed = time.monotonic()  # the prober is to show it as it is since then
        self._store = store
        self._settings = store.service.settings
        self._conflicts = ConflictDetector(store.service)
        self._helper_lock = threading.Lock()
        self._prepared: dict[str, HardwareHelper] = {}  # by job
        self._threads: dict[Kind, threading.Thread] = {}
        if _CUTS in store.state.lease_holders:  # our predecessor was killed, and its helper with it
            store.update(lambda state: state.with_lease_holder(_CUTS, False))

    def request_probe(self) -> None:
        self.hardware_changed = time.monotonic()
        self._store.service.wake()

    @property
    def is_probed(self) -> bool:
        """Whether the prober has read the hardware since we started, and since the last change."""
        inventory = self._store.snapshot.inventory
        return (
            inventory.hardware_changed == self.hardware_changed
            and inventory.driver_version is not None
        )

    def knows(self, gpus: Collection[str]) -> bool:
        """Whether the snapshot shows these GPUs, and who has them, as they are now."""
        store = self._store
        return not store.state.lease and self.is_probed and store.snapshot.ledger_knows({*gpus})

    def rival(self) -> str | None:
        """Another plugin or manager of this node's devices, if there is one."""
        return self._conflicts.find(self._store.state.resources)

    @property
    def known_rival(self) -> str | None:
        """As `rival` last found it, with no new search."""
        return self._conflicts.found

    def recheck_rival(self) -> None:
        """So that the warning ends with its cause."""
        if self._conflicts.found:
            self.rival()

    def obstacle(self, intent: Intent) -> str | None:
        """What the change must wait for. It raises JobEnded for a job that is refused."""
        if other := self._lock_holder(intent):
            return other
        if self._store.state.releases:
            return "the driver to be resumed"
        if intent.kind == "persistence":  # it only undoes a change of ours, so no rival matters
            return "another change to finish" if self._helper_lock.locked() else None
        if intent.kind in ("compute mode", "dynamic vNPU", "cut") and not self.knows(intent.gpus):
            return "the prober and the kubelet to show the devices"
        if intent.kind == "diagnosis" and not self.is_probed:
            return "the prober to show the devices"
        if rival := self.rival_obstacle(intent):
            return rival
        if intent.kind == "repartition" and (unknown := self._layout_obstacle(intent)):
            return unknown
        return next(filter(None, (self._hold_obstacle(intent, h) for h in intent.holds)), None)

    def rival_obstacle(self, intent: Intent) -> str | None:
        """The part of `obstacle` that a job asks before it evicts a pod."""
        if (rival := self.rival()) and not intent.waits:
            refusals = {"reset": "nothing is reset", "diagnosis": "nothing is tested"}
            refusal = refusals.get(intent.kind, "no layout is changed")
            raise JobEnded(f"{refusal} beside {rival}; stop it first", "refused")
        return rival and f"{rival} to stop"

    def _lock_holder(self, intent: Intent) -> str | None:
        """Another job that has one of these GPUs. Changes of layout go in order of arrival."""
        state = self._store.state
        if intent.kind == "diagnosis":
            return self._test_obstacle(intent)
        for id, lock in (
            state.testing.items() if intent.kind in ("reset", "repartition", "cut") else ()
        ):
            if id != intent.job_id and not set(lock.gpus).isdisjoint(intent.gpus):
                return f"job {id}, which tests the same GPU"
        if intent.kind in ("reset", "cut") and not state.mig.changing().isdisjoint(intent.gpus):
            return "a change of its layout to finish"
        if intent.kind not in ("repartition", "cut"):
            return None
        for id, task in state.mig.tasks.items():
            if id == intent.job_id:
                break
            if not task.targets.keys().isdisjoint(intent.gpus):
                return f"job {id}, which changes the same GPU"
        for id, reset in state.resetting.items():
            if not set(reset.group).isdisjoint(intent.gpus):
                return f"job {id}, which resets the same GPU"
        return None

    def _test_obstacle(self, intent: Intent) -> str | None:
        """Here the intent's `gpus` may be instances, of which two can be tested side by side."""
        state, devices = self._store.state, self._store.snapshot.devices
        gpus = {devices[id].parent or id for id in intent.gpus if id in devices}
        if intent.job_id not in state.resetting:  # or it has the GPU, and a change waits for it
            for id, reset in state.resetting.items():
                if not gpus.isdisjoint(reset.group):
                    return f"job {id}, which resets the same GPU"
            begun = (gpu for task in state.mig.tasks.values() for gpu in task.changes)
            is_being_cut = self.is_running("cut") and not gpus.isdisjoint(state.mig.on_demand)
            if is_being_cut or not gpus.isdisjoint({*begun, *state.mig.unread}):
                return "a change of its layout to finish"
        others = {id: lock for id, lock in state.testing.items() if id != intent.job_id}
        for id, lock in others.items():
            if not set(lock.devices).isdisjoint(intent.gpus):
                return f"job {id}, which tests the same GPU"
        return "its turn among the tests" if len(others) >= TESTS_AT_ONCE else None

    def _layout_obstacle(self, intent: Intent) -> str | None:
        assignments, snapshot = self._store.state.applied.assignments, self._store.snapshot
        for id in intent.gpus:
            if id in assignments and assignments[id].sharing.on_demand:
                raise JobEnded(f"{snapshot.name_of(id)} is partitioned as pods need it", "refused")
            if id in self._store.state.mig.on_demand:
                fix = "name only other GPUs, or take `onDemand` off its pool"
                raise JobEnded(f"{snapshot.name_of(id)} is cut on demand; {fix}", "refused")
        seen = self.is_probed and all(id in snapshot.partitions for id in intent.gpus)
        return None if seen else "the prober to see the GPUs"

    def _hold_obstacle(self, intent: Intent, holds: Sequence[Hold]) -> str | None:
        state, snapshot = self._store.state, self._store.snapshot
        assignments = (state.applied.assignments.get(hold.device) for hold in holds)
        # What has not been offered since the driver was loaded cannot be handed out.
        offered = any(a and a.epoch == snapshot.epoch for a in assignments)
        return not_yet_free(holds, snapshot, needs_confirming=offered or intent.kind == "reset")

    def release_obstacle(self) -> str | None:
        """What keeps a released driver in our use. A change that has begun is finished first."""
        state, snapshot = self._store.state, self._store.snapshot
        if resetting := next(iter(state.resetting), None):
            return f"job {resetting} to finish its reset"
        if any(task.changes for task in state.mig.tasks.values()):
            return "a change of MIG to finish"
        if self._helper_lock.locked() or helper_is_running(self._settings):
            return "mgpu-helper, which is changing the hardware, to close the driver"
        if any(diagnosis_is_running(d, self._settings) for d in snapshot.devices.values()):
            return "mgpu-diagnose, which is testing a GPU, to close the driver"
        if not snapshot.plugin_has_seen(state.holds_of(DRIVER).values()):
            return "the plugin to withdraw every device"
        is_closed = snapshot.inventory.lease == state.lease
        return None if is_closed else "the prober to close the library"

    def begin(self, intent: Intent, record: Edit) -> str | None:
        """Journal a job's change, or return what it must still wait for."""
        with self._store.changed:
            if obstacle := self.obstacle(intent):
                return obstacle
            if not self._store.update(record):
                verb = {"reset": "reset", "diagnosis": "tested"}.get(intent.kind, "changed")
                raise JobEnded(
                    f"the journal cannot be written, so nothing is {verb}; mend the disk"
                )
        return None

    @contextmanager
    def driver_lease(self, job_id: str) -> Iterator[None]:
        """Have the prober close the driver, or it would block a reset or a change of MIG mode."""
        store = self._store
        store.set_step(job_id, "lease")
        store.update(lambda state: state.with_lease_holder(job_id, True))
        store.wait_regardless(job_id, self._prober_has_closed, "the prober to close the driver")
        yield
        store.update(lambda state: state.with_lease_holder(job_id, False))

    def reset(self, job_id: str) -> Outcome:
        """Make a job's journalled reset, and record it for the prober."""
        with self.driver_lease(job_id):
            logged = log_position(self._settings)  # for a helper that cannot tell a later one
            outcome = self._reset(job_id)
            if outcome.kind != "undone":
                at, intact = outcome.logged or logged, outcome.kind == "changed"
                self._store.update(
                    lambda s: s.with_reset_done(job_id, intact, at).with_faults(
                        job_id, outcome.faults
                    )
                )
            self.request_probe()
        return outcome

    def _reset(self, job_id: str) -> Outcome:
        store, plan = self._store, self._store.state.resetting[job_id]
        store.set_step(job_id, "reset")
        if not (gpu := store.snapshot.devices.get(plan.gpu)):
            return Outcome("undone", f"the driver does not list {plan.gpu}; see `microgpu health`")
        layouts = plan.mates | ({plan.gpu: plan.layout} if plan.keeps_layout else {})
        with self._helper_lock:
            try:
                return self._run(ResetDevice(gpu, layouts, plan.group), job_id)
            except HelperLost as loss:
                is_untouched = store.state.jobs[job_id].step.startswith("reset")
                return Outcome("undone" if is_untouched else "stuck", str(loss))

    def change_layouts(self, job_id: str) -> Outcome:
        """Make a job's journalled changes of layout. If the helper is lost, another undoes them."""
        store, task = self._store, self._store.state.mig.tasks[job_id]
        changes = task.real_changes()
        store.set_step(job_id, "change")
        with self._helper_lock:
            try:
                return self._run(SetLayouts(changes, task.failure), job_id, "change: ")
            except HelperLost as loss:
                failure = task.failure or str(loss)
                store.update(lambda state: state.with_task_fields(job_id, failure=failure))
            try:
                return self._run(SetLayouts(changes, failure), job_id, "change: ")
            except HelperLost as loss:
                return Outcome("stuck", f"{failure}; and while undoing that, {loss}")

    def diagnose(self, job_id: str, test: Diagnose, check: Callable[[], None]) -> Diagnosis:
        """Make a job's journalled test. If `check` raises, the test is killed."""
        store, device = self._store, test.device

        def show(step: str) -> None:
            store.set_step(job_id, f"test {device.title}: {step}")

        show("start")
        try:
            with closing(HardwareHelper(self._settings)) as helper:
                outcome = helper.run(test, {}, show, check)
            why = outcome.reason
            if outcome.diagnosis:
                return outcome.diagnosis
        except HelperHung:
            why = "it did not end in time, and was killed"
        except HelperLost:
            why = "its process died; see the agent's log, and check its memory limit"
        finally:
            self.request_probe()  # for the errors that the test has set off
            store.update(lambda state: state.with_testing(job_id, None))
        return Diagnosis(device.id, test.level, "not-run", why)

    def stuck_tests(self) -> list[str]:
        """The devices whose test was killed, and has yet to come out of the driver."""
        store = self._store
        locked = {id for lock in store.state.testing.values() for id in lock.devices}
        devices = (d for id, d in store.snapshot.devices.items() if id not in locked)
        return [device.id for device in devices if diagnosis_is_running(device, self._settings)]

    def prepare(self, job_id: str) -> None:
        """Let a lone job's helper do its imports while the holds are being confirmed."""
        if job_id not in self._prepared and len(self._store.state.mig.tasks) == 1:
            self._prepared[job_id] = HardwareHelper(self._settings)

    def discard_prepared(self, job_id: str) -> None:
        if helper := self._prepared.pop(job_id, None):
            helper.close()

    @property
    def has_work(self) -> bool:
        """Whether a reconciler's change is under way, whose end may wake nobody."""
        return any(map(self.is_running, self._threads))

    def is_running(self, kind: Kind) -> bool:
        return kind in self._threads and self._threads[kind].is_alive()

    def start(
        self,
        intent: Intent,
        operations: Sequence[Operation],
        done: Callable[[list[str]], None],
        record: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Make a reconciler's change on a thread, if nothing is in the way and `record` succeeds.

        `done` gets the reason why each operation failed, which is empty if it did not.
        """
        if self.is_running(intent.kind) or self.obstacle(intent) or not record():
            return False
        self._threads[intent.kind] = thread = threading.Thread(
            target=lambda: done([self._try(each).reason for each in operations]), daemon=True
        )
        thread.start()
        return True

    def start_cuts(
        self, operation: CutInstances, closes_prober: bool, done: Callable[[Outcome], None]
    ) -> None:
        """Like `start`, for cuts on demand. The prober reads the hardware afterwards."""
        store = self._store
        needs_lease = closes_prober or any(cut.enables for cut in operation.cuts.values())

        def run() -> None:
            if needs_lease:
                with store.changed:
                    store.update(lambda state: state.with_lease_holder(_CUTS, True))
                    store.changed.wait_for(self._prober_has_closed, PROBER_SECONDS)
            outcome = self._try(operation)
            done(outcome)
            self.request_probe()
            store.update(
                lambda s: s.with_faults(uuid.uuid4().hex, outcome.faults).with_lease_holder(
                    _CUTS, False
                )
            )

        if not (self.is_running("cut") or self.obstacle(Intent("cut", operation.cuts))):
            self._threads["cut"] = threading.Thread(target=run, daemon=True)
            self._threads["cut"].start()

    def _prober_has_closed(self) -> bool:
        return self._store.snapshot.inventory.lease == self._store.state.lease

    def _try(self, operation: Operation) -> Outcome:
        with self._helper_lock:
            if self._store.state.releases:  # asked again under the lock, for which a release waits
                return Outcome("undone", "the driver is released")
            try:
                return self._run(operation)
            except HelperLost as loss:
                return Outcome("stuck", str(loss))

    def _run(self, operation: Operation, job_id: str = "", step_prefix: str = "") -> Outcome:
        def show(step: str) -> None:
            if job_id:
                self._store.set_step(job_id, step_prefix + step)

        prepared = self._prepared.pop(job_id, None)
        with closing(prepared or HardwareHelper(self._settings)) as helper:
            return helper.run(operation, self._store.snapshot.devices, show)
