"""Cut a MIG instance for each claim that `dra` is preparing, and destroy it once that is over.

No hold is needed, since Prepare waits for the answer, and gets it only for an instance that will
stay. The whole GPU is not offered meanwhile: to change its mode for each claim, the prober would
have to close the driver, and hear of no fault on any GPU.
"""

import time
from collections.abc import Mapping
from typing import NamedTuple

from common.model.dra_claims import PreparedClaims
from common.model.dra_cuts import CutAnswers
from common.model.dra_devices import COUNTERS_GATE, Published
from common.model.holds import CORDON
from common.model.pools import pool_of
from services.controller.hardware.gate import HardwareGate, Intent
from services.controller.hardware.operations import Cut, CutInstances, Outcome
from services.controller.reconcilers.cut_plan import (
    CUTTING,
    CutPlan,
    Request,
    open_requests,
    plan_cut,
    plan_mode,
)
from services.controller.snapshot import NodeSnapshot
from services.controller.state.layouts import Desired
from services.controller.state.records import ControllerState
from services.controller.state.store import StateStore

ON_DEMAND = "on-demand"  # owns the holds on what no claim has, and cannot be destroyed
HOLD_AFTER_SECONDS = 10.0  # the prober and the ledger learn later than we do that a pod is over
PROBE_SECONDS = 0.5
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 1.0, 300.0


def with_members(
    state: ControllerState, snapshot: NodeSnapshot, published: Published | None
) -> ControllerState:
    """Take over the GPUs that `dra` offers by placements, and give the others their layouts back.

    Silence ends nothing, since `dra` may be starting. A change of layout that has begun is finished
    first, and the gate refuses one that only waits.
    """
    lacks_gate = published is not None and COUNTERS_GATE in published.missing_gates
    mig, pooled = state.mig, set() if lacks_gate else _pooled(state)
    members = {id: had for id, had in mig.on_demand.items() if id not in state.removed}
    begun = {*mig.unread, *(id for task in mig.tasks.values() for id in task.changes)}
    for id, gpu in snapshot.partitions.items():
        # A GPU that the prober has just found again has yet to be put back in its pool.
        is_wanted = id in pooled or (not lacks_gate and _is_in_config(id, state, snapshot))
        if id in members and not is_wanted:
            desired = mig.desired.get(id, Desired(members[id], "job"))
            state = state.with_settled(id, desired, None).with_unsettled([id])
            del members[id]
        elif published and id in published.on_demand and id in pooled - begun:
            members.setdefault(id, gpu.counts(gpu.layout))
    return state.with_mig(on_demand=members)


class _Attempt(NamedTuple):
    """A cut that was tried, and that the prober has not shown to be done."""

    cut: Cut
    tries: int
    outcome: Outcome
    ended: float

    @property
    def retry_at(self) -> float:
        """The second try follows at once."""
        pause = FIRST_RETRY_SECONDS * 2.0 ** min(self.tries - 2, 10) if self.tries > 1 else 0
        return self.ended + min(pause, LAST_RETRY_SECONDS)

    @property
    def blames_prober(self) -> bool:
        """Its open library may keep an instance in use, or go on showing it."""
        return self.outcome.was_in_use or self.outcome.kind == "changed"

    @property
    def trouble(self) -> str:
        return self.outcome.reason or "the driver does not show the change that was made"


class OnDemandMigReconciler:
    """Carries out `plan_cut` for each GPU, and answers the claims."""

    def __init__(self, store: StateStore, gate: HardwareGate) -> None:
        self.answers = CutAnswers()
        self._store, self._gate = store, gate
        self._attempts: dict[str, _Attempt] = {}  # by GPU
        self._occupied_since: dict[str, float] = {}

    @property
    def _sees_hardware(self) -> bool:
        gate = self._gate
        return not gate.is_running("cut") and gate.is_probed and not self._store.state.lease

    @property
    def is_changing(self) -> bool:
        """Whether the snapshot may show an instance that is going, which no other pool must get."""
        return bool(self._store.state.mig.on_demand) and not self._sees_hardware

    def update_members(self, snapshot: NodeSnapshot, published: Published | None) -> None:
        store, before = self._store, self._store.state.mig.on_demand
        if self._sees_hardware:
            store.update(lambda state: with_members(state, snapshot, published))
        for id in before.keys() ^ store.state.mig.on_demand.keys():
            since = "no longer" if id in before else "now"
            message = f"{snapshot.name_of(id)} is {since} cut into MIG instances on demand"
            store.service.event("MigOnDemand", message, device=id)

    def step(
        self, snapshot: NodeSnapshot, claims: PreparedClaims | None, published: Published | None
    ) -> float | None:
        """It never waits for the driver. It returns the pause before it must run again, if any."""
        store = self._store
        members = store.state.mig.on_demand.keys() & _pooled(store.state)
        if not members:
            self.answers, self._attempts = CutAnswers(), {}
            self._report({}, snapshot)
        if not (members and published and claims and claims.boot == snapshot.epoch.boot):
            return None  # after a wipe of Redis, every instance would look unwanted
        members &= set(published.on_demand)  # beside NVIDIA's driver, the instances may be its
        requests = open_requests(claims, self.answers.instances)
        if not self._sees_hardware:
            self._keep_waiting(requests)
            return None
        plans, spared = {}, _spared(store.state, claims)
        for gpu in (gpu for id, gpu in snapshot.partitions.items() if id in members):
            own = {id: entry for id, entry in requests.items() if entry.placement.gpu == gpu.gpu}
            given = gpu, own, snapshot, spared
            plans[gpu.gpu] = plan_cut(*given) if gpu.enabled else plan_mode(*given, claims)
        self._attempts = {
            id: last
            for id, last in self._attempts.items()
            if id in plans and plans[id].cut == last.cut
        }
        self._report(plans, snapshot)
        self._answer(requests, plans, self._start(plans, snapshot))
        return self._pause(plans)

    def _start(self, plans: Mapping[str, CutPlan], snapshot: NodeSnapshot) -> dict[str, str]:
        """Start the cuts that are due, and say for each other GPU what keeps its cut back."""
        due, delays = {}, {}
        for id, cut in ((id, plan.cut) for id, plan in plans.items() if plan.cut):
            health, last = snapshot.health.get(id), self._attempts.get(id)
            if health and not health.runs_work:  # a call that hangs would hold up every other GPU
                delays[id] = f"{snapshot.name_of(id)} is unhealthy: {health.reason}"
            elif obstacle := self._gate.obstacle(Intent("cut", [id])):
                delays[id] = f"waiting for {obstacle}"
            elif last and time.monotonic() < last.retry_at:
                delays[id] = last.trouble
            else:
                due[id] = cut
        earlier = {id: last for id, last in self._attempts.items() if id in due}

        def done(outcome: Outcome) -> None:
            for id, cut in due.items():
                tries = earlier[id].tries + 1 if id in earlier else 1
                own = outcome.by_gpu.get(id, outcome)
                self._attempts[id] = _Attempt(cut, tries, own, time.monotonic())

        if due:
            closes_prober = any(last.blames_prober for last in earlier.values())
            self._gate.start_cuts(CutInstances(due), closes_prober, done)
        return delays | {id: last.trouble for id, last in earlier.items() if last.tries > 1}

    def _answer(
        self, requests: Mapping[str, Request], plans: Mapping[str, CutPlan], delays: dict[str, str]
    ) -> None:
        instances, waiting = {}, {}
        for id, request in requests.items():
            gpu = request.placement.gpu
            if gpu not in plans:
                waiting[id] = "its GPU is not being cut on demand; see `microgpu status`"
            elif id in plans[gpu].instances:
                instances[id] = plans[gpu].instances[id]
            else:
                reason = plans[gpu].waiting[id]
                is_planned = reason == CUTTING or plans[gpu].cut == Cut(enables=True)
                waiting[id] = delays.get(gpu, reason) if is_planned else reason
        self.answers = CutAnswers(instances, waiting)

    def _keep_waiting(self, requests: Mapping[str, Request]) -> None:
        old, gate = self.answers, self._gate
        obstacle = not gate.is_running("cut") and gate.obstacle(Intent("cut"))
        instances = {id: device for id, device in old.instances.items() if id in requests}
        waiting = {
            id: f"waiting for {obstacle}" if obstacle else old.waiting.get(id, CUTTING)
            for id in requests
            if id not in instances
        }
        self.answers = CutAnswers(instances, waiting)

    def _report(self, plans: Mapping[str, CutPlan], snapshot: NodeSnapshot) -> None:
        """Hold what stays though no claim wants it, so that nothing that overlaps it is offered."""
        failed = {id: last for id, last in self._attempts.items() if last.tries > 1}
        stays = {id: why for plan in plans.values() for id, why in plan.occupied.items()}
        for last in failed.values():
            computes = (c for instance in last.cut.destroys for c in instance.computes)
            stays |= {compute.id: last.trouble for compute in computes}
        now, held = time.monotonic(), self._store.state.holds_of(ON_DEMAND)
        cordoned = self._store.state.holds_of(CORDON)
        self._occupied_since = {id: self._occupied_since.get(id, now) for id in stays}
        reasons = {
            id: f"MIG on demand waits for it: {stays[id]}"
            for id, since in self._occupied_since.items()
            if id not in cordoned and (id in held or now - since >= HOLD_AFTER_SECONDS)
        }
        if reasons or held:
            self._store.update(lambda state: state.with_holds(ON_DEMAND, reasons))
        troubles = (
            f"cannot {'turn on MIG for' if last.cut.enables else 'cut'} "
            f"{snapshot.name_of(id)}: {last.trouble}"
            for id, last in failed.items()
        )
        self._store.service.warning("on-demand", "; ".join(troubles) or None)

    def _pause(self, plans: Mapping[str, CutPlan]) -> float | None:
        gate, awaits_process = self._gate, any(plan.awaits_process for plan in plans.values())
        is_due = time.monotonic() - gate.hardware_changed > PROBE_SECONDS
        if awaits_process and is_due and not gate.is_running("cut"):
            gate.request_probe()
        return PROBE_SECONDS if awaits_process else None


def _pooled(state: ControllerState) -> set[str]:
    return {id for id, entry in state.applied.assignments.items() if entry.mig_on_demand}


def _is_in_config(gpu: str, state: ControllerState, snapshot: NodeSnapshot) -> bool:
    pool = pool_of(snapshot.devices[gpu], state.pools or ()) if gpu in snapshot.devices else None
    return pool is not None and pool.cuts_mig


def _spared(state: ControllerState, claims: PreparedClaims) -> dict[str, str]:
    """Instances that are cordoned, and devices that claims had before their GPU was cut."""
    instances = state.holds_of(CORDON).keys() - state.mig.on_demand.keys()
    cordoned = dict.fromkeys(instances, "it is cordoned")
    claimed = {
        device.device: f"the claim {claim.title} has it"
        for claim, device in claims.devices()
        if device.device and not device.placement
    }
    return cordoned | claimed
