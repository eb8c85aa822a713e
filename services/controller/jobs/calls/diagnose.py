"""Test a GPU or an instance that no pod is using."""

import time

from common.health.defaults import UNTESTED
from common.model.health import HealthAction
from common.model.jobs import Job
from services.controller.hardware.gate import Intent
from services.controller.jobs.context import JobContext, find_device
from services.controller.jobs.diagnosis import DiagnosisRun, processes_on, sharing_memory
from services.controller.jobs.eviction import Evictor
from services.controller.reconcilers.auto_reset import AUTHOR
from services.controller.state.journal import JobEnded
from services.controller.state.records import ControllerState, owner_of

PROCESS_SECONDS = 10.0  # for the prober to see that an MPS server or an ended pod's process is gone
# A pod that has kept its GPU through a reboot may itself be waiting for it to return.
AUTOMATIC_SECONDS = 30.0


def admit(job: Job, state: ControllerState, context: JobContext) -> ControllerState:
    snapshot = context.snapshot
    id = find_device(job, state, snapshot)
    if id not in snapshot.devices:
        raise JobEnded(f"the driver does not list {id}; see `microgpu health`", "refused")
    if snapshot.devices[id].kind != "GPU":
        raise JobEnded(f"there is no test for {snapshot.name_of(id)}, only for GPUs", "refused")
    reasons = dict.fromkeys(sharing_memory(id, snapshot), f"job {job.id} is testing it")
    state = state.with_holds(owner_of(job.id), reasons)
    users = snapshot.pod_names(snapshot.reach_of(state.holds_of(owner_of(job.id)).values()))
    if users and not (job.waits or job.author == AUTHOR):
        raise JobEnded(f"in the way: {users}; give --when-idle or --evict", "refused")
    return state.with_job_on(job, id)


def run(context: JobContext) -> str:
    job, id = context.job, context.job.device or ""
    tests = DiagnosisRun(context, job.arguments["level"], is_automatic=job.author == AUTHOR)
    try:
        _await_idle(context, id)
        worst = tests.run()
    except JobEnded as end:
        if job.author != AUTHOR or end.state not in ("refused", "cancelled"):
            raise
        context.store.update(lambda s: s.with_health_action(HealthAction.new(id, "skip-test")))
        name = context.snapshot.name_of(id)
        raise JobEnded(f"{name} returns untested: {end}", end.state) from end
    result = tests.in_words(worst)
    if worst.outcome != "passed":
        raise JobEnded(result)
    faults = (h for h in context.snapshot.health_of(id) if not h.serves and h.signal != UNTESTED)
    if fault := next(faults, None):
        raise JobEnded(f"{result}, but is not healthy: {fault.reason}; {fault.next_action}")
    return result


def _await_idle(context: JobContext, id: str) -> None:
    job, gate = context.job, context.gate
    holds = list(context.state.holds_of(owner_of(job.id)).values())
    intent = Intent("diagnosis", [id], job.id, job.waits, [holds])
    patience = AUTOMATIC_SECONDS if job.author == AUTHOR else PROCESS_SECONDS
    used_since: float | None = None

    def obstacle() -> str | None:
        nonlocal used_since
        snapshot, waiting = context.snapshot, gate.obstacle(intent)
        user = snapshot.user_of(snapshot.reach_of(holds))
        pids = [pid for hold in holds for pid in processes_on(hold.device, snapshot)]
        if pids and not (user or waiting):
            user = f"process {pids[0]}"
        used_since = (used_since or time.monotonic()) if user else None
        if used_since and not job.waits and time.monotonic() - used_since > patience:
            raise JobEnded(f"{user} is in the way; test it with --when-idle", "refused")
        return f"{user} to end" if user else waiting

    context.step("hold")
    if job.arguments["evict"]:
        Evictor(context).until_free(lambda: holds, lambda: gate.rival_obstacle(intent))
    context.wait(obstacle)
