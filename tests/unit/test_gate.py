"""The gate's preconditions, with a real state file, and the real helper on a simulated machine."""

import queue
import socket
from dataclasses import replace as changed
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from common.config.settings import Settings
from common.model.allocation import LedgerState
from common.model.holds import DRIVER
from common.model.partition import Partitioning
from common.model.pools import Assignment, StoredApplied
from common.model.units import SharingSpec
from common.process.heartbeat import Heartbeat
from common.process.service import Service
from services.controller.hardware.gate import HardwareGate, Intent, not_yet_free
from services.controller.hardware.operations import SetModes
from services.controller.jobs.eviction import Evictor
from services.controller.state import diagnoses
from services.controller.state.journal import JobEnded
from services.controller.state.layouts import Change, Desired, Task
from services.controller.state.records import Resetting, state_file
from services.controller.state.store import StateStore
from tests.support.hardware import simulated
from tests.support.records import EPOCH
from tests.support.snapshots import allocation, snapshot_of

JOBS = ("reset", "repartition")
RECONCILERS = ("compute mode", "dynamic vNPU", "cut")
KINDS = (*JOBS, *RECONCILERS, "persistence")


class Node:
    """Two GPUs on offer, of which the first is free, and under a job's confirmed hold."""

    def __init__(self, folder):
        self.backend, _ = simulated(folder, "2xa100-40gb")
        self.settings = Settings(
            node_name="node1", state_dir=folder, kubelet_dir=folder, simulate="2xa100-40gb"
        )
        self.store = StateStore(Service("mig", self.settings, Heartbeat()))
        self.gate = HardwareGate(self.store)
        gpus = [self.backend.inspect(index).devices[0] for index in (0, 1)]
        self.gpu, self.other = (gpu.id for gpu in gpus)
        self.offer(Assignment("nvidia.com/gpu", EPOCH))
        self.store.update(lambda state: state.with_hold("job j", self.gpu, "a test"))
        self.holds = self.store.state.holds
        partitions = {d.id: Partitioning(d.id, d.index, d.model, (0, 0), True) for d in gpus}
        self.store.set_snapshot(snapshot_of(*gpus, partitions=partitions))
        self.see_in("inventory", hardware_changed=self.gate.hardware_changed, driver_version="580")
        self.see_in("ledger", confirmed_holds=(self.holds[0].id,))

    def offer(self, assignment):
        assignments = dict.fromkeys((self.gpu, self.other), assignment)
        self.store.set_fields(applied=StoredApplied(assignments))

    def see(self, **fields):
        self.store.set_snapshot(changed(self.store.snapshot, **fields))

    def see_in(self, part, **fields):
        self.see(**{part: replace(getattr(self.store.snapshot, part), **fields)})

    def intent(self, kind, waits=True):
        return Intent(kind, [self.gpu], "j", waits, [self.holds] if kind in JOBS else ())

    def obstacles(self):
        found = {kind: self.gate.obstacle(self.intent(kind)) for kind in KINDS}
        return {kind: obstacle for kind, obstacle in found.items() if obstacle}

    def begin_reset(self):
        plan = {"j": Resetting(self.gpu, None)}
        return self.gate.begin(self.intent("reset"), lambda state: replace(state, resetting=plan))

    def make_exclusive(self, record=lambda: True):
        """Why that failed, or None if it was not started."""
        ends, operations = queue.Queue(), [SetModes({self.gpu: True})]
        started = self.gate.start(self.intent("compute mode"), operations, ends.put, record)
        return ends.get(timeout=60) if started else None


@pytest.fixture
def node(tmp_path_factory):
    return Node(tmp_path_factory.mktemp("g"))  # short, for a socket's sake


@pytest.fixture
def rival(node):
    node.settings.plugin_dir.mkdir()
    with socket.socket(socket.AF_UNIX) as plugin:
        plugin.bind(str(path := node.settings.plugin_dir / "nvidia-gpu.sock"))
        plugin.listen()
        yield f"the plugin that serves nvidia.com/gpu on {path}"


def test_nothing_is_in_the_way_of_a_free_gpu_under_a_confirmed_hold(node):
    assert node.obstacles() == {}


def test_a_diagnosis_locks_only_its_own_gpu_and_two_run_at_once(node):
    def lock(job, gpu):
        node.store.update(lambda state: state.with_testing(job, diagnoses.Testing((gpu,), (gpu,))))

    def obstacle():
        return node.gate.obstacle(node.intent("diagnosis"))

    lock("a", node.other)
    assert (node.obstacles(), obstacle()) == ({}, None)
    lock("b", "a third")
    assert (node.obstacles(), obstacle()) == ({}, "its turn among the tests")
    lock("b", node.gpu)
    assert obstacle() == "job b, which tests the same GPU"
    assert node.obstacles() == dict.fromkeys((*JOBS, "cut"), obstacle())


def test_a_release_stops_every_change(node):
    node.store.update(lambda state: state.with_release("order", "an upgrade"))
    assert node.obstacles() == dict.fromkeys(KINDS, "the driver to be resumed")


def test_a_rival_stops_all_but_the_undoing_of_our_own_change(node, rival):
    assert node.obstacles() == dict.fromkeys((*JOBS, *RECONCILERS), f"{rival} to stop")


@pytest.mark.parametrize("kind", JOBS)
def test_a_job_that_does_not_wait_is_refused_beside_a_rival(node, rival, kind):
    with pytest.raises(JobEnded, match=f"beside {rival}; stop it first") as end:
        node.gate.obstacle(node.intent(kind, waits=False))
    assert end.value.state == "refused"


@pytest.mark.parametrize(
    ("ledger", "obstacle"),
    [
        (lambda node: {"confirmed_holds": ()}, "the kubelet to confirm the hold"),
        (lambda node: {"busy": (node.gpu,)}, "the kubelet to tell who has the device"),
        (
            lambda node: {"podless_claims": {node.gpu: "lab/x", node.other: "lab/y"}},
            "the kubelet to unprepare lab/x, which no pod has",
        ),
    ],
)
def test_a_job_needs_the_kubelets_word(node, ledger, obstacle):
    node.see_in("ledger", **ledger(node))
    assert node.obstacles() == dict.fromkeys(JOBS, obstacle)


@pytest.mark.parametrize(
    ("claim", "user"), [("lab/x", "the claim lab/x, which the kubelet"), (None, "a pod that")]
)
def test_a_claim_that_has_outlived_its_pod_is_named_as_the_user(node, claim, user):
    node.see_in("ledger", busy=(node.gpu,), podless_claims={node.gpu: claim} if claim else {})
    assert node.store.snapshot.user_of({node.gpu}).startswith(user)
    assert node.store.snapshot.user_of({node.other}) == ""


def test_a_pod_is_in_the_way_only_on_its_own_gpu(node):
    node.see(allocations={"a": allocation(node.other)})
    assert node.obstacles() == {}
    node.see(allocations={"a": allocation(node.gpu)})
    assert node.obstacles() == dict.fromkeys(JOBS, "default/a to end")


def test_evictions_stop_when_a_rival_appears_between_two_tries(node, request, monkeypatch):
    monkeypatch.setattr("services.controller.hardware.conflicts.SCAN_SECONDS", 0)
    node.see(allocations={"a": allocation(node.gpu)})
    node.see_in("advertised", holds_seen=(node.holds[0].id,))

    def give_up(reason):
        raise JobEnded(reason)

    evictor = Evictor(
        SimpleNamespace(
            store=node.store,
            state=node.store.state,
            snapshot=node.store.snapshot,
            await_change=give_up,
        )
    )
    tries = []

    def evict_in_vain(devices):
        assert not tries, "it evicts beside the rival"
        tries.append(request.getfixturevalue("rival"))

    evictor.evict = evict_in_vain
    with pytest.raises(JobEnded, match=r"the plugin that serves .* to stop"):
        evictor.until_free(
            lambda: node.holds, lambda: node.gate.rival_obstacle(node.intent("reset"))
        )
    assert tries


def test_an_absent_ledger_frees_nothing(node):
    node.see(ledger=LedgerState())
    assert node.obstacles().keys() == {*JOBS, *RECONCILERS}


def test_only_a_layout_that_was_never_offered_changes_without_a_confirmation(node):
    node.offer(Assignment("nvidia.com/gpu", replace(EPOCH, boot="earlier")))
    node.see_in("ledger", confirmed_holds=())
    assert node.obstacles() == {"reset": "the kubelet to confirm the hold"}


def test_no_change_is_planned_from_a_snapshot_that_is_older_than_the_last_change(node):
    node.gate.request_probe()
    assert node.obstacles().keys() == {"repartition", *RECONCILERS}


def test_reconcilers_wait_while_a_job_has_the_driver_lease(node):
    node.store.update(lambda state: state.with_lease_holder("k", True))
    assert node.obstacles().keys() == {*RECONCILERS}


def test_a_job_locks_its_own_gpu_and_no_other(node):
    def lock(gpu):
        node.store.set_mig(tasks={"k": Task({gpu: Desired(None, "job")})})

    lock(node.other)
    assert node.obstacles() == {}
    lock(node.gpu)
    assert node.obstacles() == {
        "repartition": "job k, which changes the same GPU",
        "reset": "a change of its layout to finish",
        "cut": "a change of its layout to finish",
    }


def test_a_later_change_of_layout_holds_up_no_earlier_one(node):
    node.store.set_mig(tasks=dict.fromkeys("jk", Task({node.gpu: Desired(None, "job")})))
    assert node.gate.obstacle(node.intent("repartition")) is None


def test_a_reset_locks_its_whole_group(node):
    node.store.set_fields(resetting={"k": Resetting(node.other, None)})
    assert node.obstacles() == {}
    node.store.set_fields(resetting={"k": Resetting(node.other, None, mates={node.gpu: None})})
    assert node.obstacles() == dict.fromkeys(
        ("repartition", "cut"), "job k, which resets the same GPU"
    )


def test_no_job_changes_the_layout_of_a_chip_that_pods_lay_out(node):
    node.offer(Assignment("r", EPOCH, SharingSpec("replicas", 8, on_demand=True)))
    with pytest.raises(JobEnded, match="as pods need it"):
        node.gate.obstacle(node.intent("repartition"))


def test_no_job_changes_the_layout_of_a_gpu_that_is_cut_on_demand(node):
    node.store.set_mig(on_demand={node.other: None})
    assert node.obstacles() == {}
    node.store.set_mig(on_demand={node.gpu: None})
    with pytest.raises(JobEnded, match="GPU 0 is cut on demand; name only other GPUs"):
        node.gate.obstacle(node.intent("repartition"))


def test_a_change_is_journalled_only_once_nothing_is_in_its_way(node):
    node.see(allocations={"a": allocation(node.gpu)})
    assert (node.begin_reset(), node.store.state.resetting) == ("default/a to end", {})
    node.see(allocations={})
    assert node.begin_reset() is None
    assert state_file(node.settings).load().resetting == {"j": Resetting(node.gpu, None)}


def test_a_change_that_cannot_be_written_down_ends_its_job(node):
    (node.settings.state_dir / ".worker.json.tmp").mkdir()
    with pytest.raises(JobEnded, match="the journal cannot be written, so nothing is reset"):
        node.begin_reset()


def test_a_reconcilers_change_is_made_only_if_it_is_written_down(node):
    assert node.make_exclusive(record=lambda: False) is None
    assert not node.backend.partitioning(node.gpu).exclusive
    assert node.make_exclusive() == [""]
    assert node.backend.partitioning(node.gpu).exclusive


def test_a_reconcilers_change_is_not_started_beside_a_rival(node, rival):
    assert node.make_exclusive() is None


def test_a_release_that_comes_at_the_last_moment_still_keeps_the_helper_out(node):
    def release():
        return node.store.update(lambda state: state.with_release("order", "an upgrade"))

    assert node.make_exclusive(record=release) == ["the driver is released"]
    assert not node.backend.partitioning(node.gpu).exclusive


def test_a_release_waits_for_changes_then_for_the_plugin_then_for_the_prober(node):
    store, obstacle = node.store, node.gate.release_obstacle
    node.begin_reset()
    store.set_mig(tasks={"k": Task({}, {node.other: Change(None, (), ())})})
    store.update(
        lambda state: state.with_release("order", "why").with_hold(DRIVER, node.gpu, "why")
    )
    assert obstacle() == "job j to finish its reset"
    store.set_fields(resetting={})
    assert obstacle() == "a change of MIG to finish"
    store.set_mig(tasks={})
    assert obstacle() == "the plugin to withdraw every device"
    node.see_in("advertised", holds_seen=tuple(hold.id for hold in store.state.holds))
    assert obstacle() == "the prober to close the library"
    node.see_in("inventory", lease=store.state.lease)
    assert obstacle() is None


def test_a_gpu_that_is_not_listed_is_not_free_while_pods_may_be_on_its_instances(node):
    node.see(devices={node.other: node.store.snapshot.devices[node.other]})
    node.see_in("inventory", unidentified=(0,))
    assert not_yet_free(node.holds, node.store.snapshot) is None

    node.see_in("ledger", busy=("MIG-1",))
    assert not_yet_free(node.holds, node.store.snapshot).startswith("GPU 0 to answer")
