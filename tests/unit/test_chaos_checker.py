"""The chaos run's checker objects to what it should."""

import math
from datetime import datetime
from types import SimpleNamespace

import pytest

from common.model.jobs import Job
from services.controller.jobs.diagnosis import awaited_figures
from tests.chaos import agreement, excuses, truth, usage
from tests.chaos.admin import Admin
from tests.chaos.agreement import Record, World
from tests.chaos.breaks import BREAKS
from tests.chaos.claims import HAMI, Claimed
from tests.chaos.gpus import SHARED_GPU, WHOLE_GPU
from tests.chaos.safety import Safety
from tests.chaos.seeds import ROOT, violations
from tests.chaos.silent import Card, SilentFaults
from tests.chaos.truth import Container, Grant
from tests.chaos.withdrawal import Withdrawal

GPU = "GPU-1"
STATUS = {"working": True, "pools": {GPU: "r"}}
DEVICES = {GPU: {"index": 0, "parent": None, "partitioned": False}}
IDLE = Record({}, DEVICES, {}, {}, STATUS, [], [])
POD = Grant("a", "uid", "main", "r", GPU)
JOB = {"finished": None, "device": None, "step": "hold", "action": "mig_apply", "arguments": {}}


def broken_rules(record=IDLE, grants=(), offered=(("r", GPU),)):
    world = World(set(grants), set(offered), {GPU: 0}, record, record)
    return {rule for rule, _ in (*agreement.ledgers(world), *agreement.the_rest(world))}


def held_by(owner):
    holds = [{"device": GPU, "owner": owner}]
    return IDLE._replace(status=STATUS | {"holds": holds, "withheld": {GPU: "held"}})


def test_a_pod_must_be_in_both_ledgers():
    assert broken_rules() == set()
    assert broken_rules(grants=[POD]) == {"ledger", "mirror"}


@pytest.mark.parametrize(
    ("differences", "broken"),
    [
        ({}, set()),
        ({"published": set()}, {"slice"}),
        ({"kept": {"claim-1"}}, {"cut"}),
        ({"uids": set()}, {"ledger", "mirror"}),
        ({"running": {("b", "MIG-1")}}, {"ledger", "mirror"}),
    ],
)
def test_claims_must_agree_with_the_slices_the_hardware_and_the_ledger(differences, broken):
    gpu = {"index": 9, "parent": None, "partitioned": True}
    record = IDLE._replace(
        devices={GPU: gpu, "MIG-1": gpu | {"parent": GPU, "partitioned": False}},
        allocations={"a": {"claim": "c", "pod": "a", "pod_uid": "uid", "device": "MIG-1"}},
    )
    claimed = Claimed((9,), {9}, {("a", 9)}, {("a", "MIG-1")}, {"uid"}, {"cut-1"})
    claimed = claimed._replace(**differences)
    world = World(set(), set(), {"MIG-1": 9}, record, record, claimed)
    assert {rule for rule, _ in (*agreement.ledgers(world), *agreement.the_rest(world))} == broken


def test_a_missing_unit_needs_a_reason_that_is_true():
    assert broken_rules(offered=()) == {"reason"}
    assert broken_rules(held_by("cordon"), offered=()) == set()
    assert broken_rules(held_by("cordon")) == {"reason"}
    stale = IDLE._replace(status=STATUS | {"withheld": {GPU: "held"}})
    assert broken_rules(stale, offered=()) == {"reason"}


@pytest.mark.parametrize("owner", ["config", "read-back", "job gone"])
def test_a_hold_needs_a_cause(owner):
    assert broken_rules(held_by(owner), offered=()) == {"hold"}


def test_an_order_may_wait_only_for_a_pod_that_is_there():
    waiting = held_by("job j")._replace(jobs={"j": JOB | {"waiting_for": "default/a to end"}})
    assert "job" in broken_rules(waiting, offered=())
    assert "job" not in broken_rules(waiting, [POD], offered=())


@pytest.mark.parametrize(("kept", "may_wait"), [({"c"}, True), ({"other"}, False)])
def test_an_order_may_wait_only_for_a_claim_that_the_kubelet_keeps(kept, may_wait):
    job = JOB | {"waiting_for": "the kubelet to unprepare default/c, which no pod has"}
    record = held_by("job j")._replace(jobs={"j": job})
    world = World(set(), set(), {GPU: 0}, record, record, Claimed(kept=kept))
    assert (not list(agreement.the_rest(world))) == may_wait


@pytest.mark.parametrize(
    ("kept", "allocated", "may_wait"),
    [({"c"}, set(), True), (set(), set(), False), ({"c"}, {("a", 0)}, False)],
)
def test_a_drain_may_wait_only_for_a_deleted_pod_whose_claim_is_kept(kept, allocated, may_wait):
    job = JOB | {"action": "drain", "waiting_for": "default/a to end"}
    entries = {"a": {"claim": "c", "pod": "a", "device": GPU}}
    record = held_by("job j")._replace(jobs={"j": job}, allocations=entries)
    world = World(set(), set(), {GPU: 0}, record, record, Claimed(allocated=allocated, kept=kept))
    assert (not list(agreement.the_rest(world))) == may_wait


def test_a_diagnosis_that_awaits_figures_names_the_job_that_will_bring_them():
    arguments = {"author": "a", "expires_in": 60}
    now = datetime.now()
    own, other = (Job.new(id, "diagnose", arguments, now) for id in ("own", "j"))
    waiting = held_by("job j")._replace(
        jobs={
            "own": JOB | {"waiting_for": awaited_figures(own, [other])},
            "j": JOB | {"waiting_for": "default/a to end"},
        }
    )
    assert "job" not in broken_rules(waiting, [POD], offered=())
    assert awaited_figures(own, []) is None


@pytest.mark.parametrize(
    ("rule", "forced", "seconds", "is_excused"),
    [
        ("shared", {"old"}, 2.9, True),
        ("shared", {"old"}, 3.1, False),
        ("shared", set(), 0.5, False),
        ("destroyed", {"old"}, 1.9, True),
        ("destroyed", {"old"}, 2.1, False),
    ],
)
def test_a_forced_delete_excuses_only_the_grace(tmp_path, rule, forced, seconds, is_excused):
    killed = datetime(datetime.now().year, 6, 1, 12)
    (tmp_path / "k/log").mkdir(parents=True)
    (tmp_path / "k/log/kubelet.log").write_text(
        f'I{killed:%m%d %H:%M:%S.%f} 1 a.go:1] "Killing container with a grace period" '
        'pod="default/old" podUID="uid" containerName="main" gracePeriod=2\n'
    )
    (tmp_path / "k/log/containerd.log").touch()
    workload = SimpleNamespace(forced=forced, deleted={"old"})
    safety = Safety(SimpleNamespace(folder=tmp_path), workload, None, patience=1)
    old, first = (
        Container("old", "main", "r", True, "uid", frozenset({GPU})),
        killed.timestamp() - 1,
    )
    safety._suspicions[rule, (old, old._replace(pod="new"))] = [first, first + seconds]
    assert [broken for broken, _ in safety.judge({})] == ([] if is_excused else [rule])


CANCELLED_AT_100 = r"""
msg="RunPodSandbox for &M{Name:a,Uid:uid,} returns sandbox id \"s1\""
msg="CreateContainer within sandbox \"s1\" for &M{Name:main,} returns container id \"c1\""
time="1970-01-01T00:01:36Z" msg="StartContainer for \"c1\""
time="1970-01-01T00:01:40Z" msg="StartContainer for \"c1\" failed" error="context canceled"
"""
REFUSED = 'I0601 12:00:00.0 1 a.go:1] "Pod admission denied" pod="default/a" example.com/whole'


@pytest.mark.parametrize(
    ("pod", "container", "last_seen", "kubelet_stop", "kubelet_log", "is_excused"),
    [
        ("a", "main", 99, 99.5, REFUSED, True),
        ("a", "main", 99, 96.1, "", True),  # containerd is slow to give up
        ("a", "main", 99, 93, "", False),
        ("a", "main", 99, 100.5, "", False),
        ("a", "main", 101, 99.5, REFUSED, False),
        ("a", "main", 101, 99.5, "", False),
        ("a", "sidecar", 101, 99.5, "", True),
        ("a", "sidecar", 50, 99.5, "", False),
        ("a", "sidecar", 101, 99.5, REFUSED, False),
        ("b", "main", 99, 99.5, "", False),
        ("b", "sidecar", 101, 99.5, "", False),
    ],
)
def test_a_cancelled_start_excuses_no_other_death(
    tmp_path, pod, container, last_seen, kubelet_stop, kubelet_log, is_excused
):
    (tmp_path / "k/log").mkdir(parents=True)
    (tmp_path / "k/log/kubelet.log").write_text(kubelet_log)
    (tmp_path / "k/log/containerd.log").write_text(CANCELLED_AT_100)
    node = SimpleNamespace(folder=tmp_path, outages={"plugin": []}, kubelet_stops=[kubelet_stop])
    safety = Safety(node, SimpleNamespace(deleted=set()), SimpleNamespace(evicting={}), patience=1)
    safety._ended[Container(pod, container, "r", True, "uid", frozenset({GPU}))] = last_seen
    assert [broken for broken, _ in safety.judge({})] == ([] if is_excused else ["killed"])


@pytest.mark.parametrize(
    ("told_to_end", "evicting", "is_excused"),
    [("11:59:59.0", {"j": 0}, True), ("12:00:01.0", {"j": 0}, False), ("11:59:59.0", {}, False)],
)
def test_an_eviction_excuses_only_a_later_refusal(tmp_path, told_to_end, evicting, is_excused):
    (tmp_path / "k/log").mkdir(parents=True)
    (tmp_path / "k/log/kubelet.log").write_text(
        f'{REFUSED}\nI0601 {told_to_end} 1 a.go:1] "Killing container with a grace period" '
        'pod="default/a" podUID="uid" containerName="main" gracePeriod=2\n'
    )
    (tmp_path / "k/log/containerd.log").touch()
    node = SimpleNamespace(folder=tmp_path, outages={"plugin": []})
    admin = SimpleNamespace(evicting=evicting)
    safety = Safety(node, SimpleNamespace(deleted=set()), admin, patience=1)
    safety._ended[Container("a", "main", "r", True, "uid", frozenset({GPU}))] = 0
    safety._gpus_of["a"] = {0}
    assert [broken for broken, _ in safety.judge({})] == ([] if is_excused else ["killed"])


@pytest.mark.parametrize(
    ("metadata", "broken"), [({"deletionTimestamp": "then"}, []), ({}, ["killed"])]
)
def test_an_evicted_pod_may_outlive_the_job_that_evicted_it(tmp_path, metadata, broken):
    (tmp_path / "k/log").mkdir(parents=True)
    for name in ("kubelet", "containerd"):
        (tmp_path / f"k/log/{name}.log").touch()
    node, admin = SimpleNamespace(folder=tmp_path), SimpleNamespace(evicting={"drain": 0})
    safety = Safety(node, SimpleNamespace(deleted=set()), admin, patience=1)
    safety._gpus_of["a"] = {0}
    assert not list(safety.judge({"a": {"metadata": metadata}}))

    admin.evicting = {}
    safety._ended[Container("a", "main", "r", True, "uid", frozenset({GPU}))] = 0
    assert [rule for rule, _ in safety.judge({})] == broken


def test_an_order_excuses_evictions_only_while_it_is_queued_or_open(tmp_path):
    admin = Admin(SimpleNamespace(name="node1", config=tmp_path / "config.yaml"), None, print)
    admin._expiries = {"queued": math.inf, "lost": 0, "open": 0, "ended": math.inf}
    admin.evicting = dict.fromkeys(admin._expiries, 0)
    admin.forget_ended({"open": JOB, "ended": JOB | {"finished": "then"}})
    assert admin.evicting.keys() == {"queued", "open"}


@pytest.mark.parametrize(
    ("deaths", "restarts", "broken"),
    [([10], 0, []), ([11], 1, ["ceiling"]), ([11], 2, []), ([8, 8], 2, ["ceiling"])],
)
def test_an_excuse_has_a_ceiling_over_all_seeds(deaths, restarts, broken):
    seed = {"violations": [], "occasions": {excuses.RESTARTS: restarts}}
    reports = [seed | {"excused": {excuses.PLUGIN_DOWN: count}} for count in deaths]
    assert [rule for rule, _ in violations(reports)] == broken


def rules_broken_by(running, folder, monkeypatch, index=0, under_test=()):
    (folder / "k/log").mkdir(parents=True)
    for name in ("kubelet", "containerd"):
        (folder / f"k/log/{name}.log").touch()
    monkeypatch.setattr(truth, "containers", lambda: running)
    monkeypatch.setattr(truth, "checkpointed", set)
    monkeypatch.setattr(truth, "hardware", lambda _: {GPU: index, "GPU-2": 1})
    monkeypatch.setattr(truth, "under_test", lambda *_: set(under_test))
    node = SimpleNamespace(folder=folder, state_dir=None, sim_dir=None)
    safety = Safety(node, SimpleNamespace(forced=set(), deleted=set()), None, patience=1)
    safety._look()
    safety._look()
    return [rule for rule, _ in safety.judge({})]


@pytest.mark.parametrize(("under_test", "broken"), [(GPU, ["tested"]), ("GPU-2", [])])
def test_no_diagnosis_runs_under_a_container(tmp_path, monkeypatch, under_test, broken):
    running = {Container("a", "main", "r", True, "uid", frozenset({GPU}))}
    assert rules_broken_by(running, tmp_path, monkeypatch, under_test=[under_test]) == broken


@pytest.mark.parametrize(
    ("pods", "index", "broken"),
    [("ab", SHARED_GPU, []), ("abc", SHARED_GPU, ["overfull"]), ("ab", WHOLE_GPU, ["shared"])],
)
def test_hamis_pods_share_only_what_has_room(tmp_path, monkeypatch, pods, index, broken):
    running = {Container(pod, "main", HAMI, True, pod, frozenset({GPU})) for pod in pods}
    assert rules_broken_by(running, tmp_path, monkeypatch, index) == broken


def silent_faults(folder, card, truncated=(), log=""):
    (folder / "agent.log").write_text(log)
    node = SimpleNamespace(folder=folder, state_dir=folder, truncated=set(truncated))
    silent = SilentFaults(node, None)
    silent._card = card
    return silent


@pytest.mark.parametrize(
    ("device", "outcome", "verdict", "offered", "truncated", "broken"),
    [
        (GPU, "wrong", "isolated", [], [], []),
        (GPU, "not-run", None, [GPU], [], []),
        (GPU, "passed", None, [GPU], [], ["wrong"]),
        ("GPU-2", "wrong", None, [GPU], [], ["wrong"]),
        (GPU, "wrong", None, [], ["plugin.json"], ["isolated"]),
        (GPU, "wrong", "isolated", [GPU], [], ["isolated"]),
        (GPU, "wrong", None, [GPU], ["prober.json"], []),
    ],
)
def test_wrong_data_is_found_and_isolates(
    tmp_path, device, outcome, verdict, offered, truncated, broken
):
    silent = silent_faults(tmp_path, Card(0, GPU, "j"), truncated)
    job = JOB | {"device": device, "diagnoses": [{"outcome": outcome}]}
    record = IDLE._replace(jobs={"j": job}, health={GPU: {"verdict": verdict}})
    world = World(set(), {("r", unit) for unit in offered}, {GPU: 0}, record, record)
    assert [rule for rule, _ in silent.judge(world)] == broken
    assert silent.excused.total() == ("prober.json" in truncated)


@pytest.mark.parametrize(
    ("log", "broken"), [("GPU 0 returns untested", []), ("GPU 1 returns untested", ["untested"])]
)
def test_a_new_card_serves_untested_only_if_the_agent_says_so(tmp_path, log, broken):
    silent = silent_faults(tmp_path, Card(0, GPU, None), log=log)
    silent._was_offered = True
    assert [rule for rule, _ in silent.judge(World(set(), set(), {}, IDLE, IDLE))] == broken


@pytest.mark.parametrize(
    ("billed", "is_right"),
    [({"a": 200}, True), ({"a": 301}, False), ({"a": 200, "b": 1}, False), ({"a": 99}, False)],
)
def test_usage_is_bounded_from_both_sides(billed, is_right):
    assert (not list(usage.compare(billed, {"a": 300}, seen=200))) == is_right


@pytest.mark.parametrize("rule", BREAKS)
def test_each_break_still_applies(rule):
    for name, old, _ in BREAKS[rule]:
        assert (ROOT / name).read_text().count(old) == 1


@pytest.mark.parametrize(
    ("looks", "prober_away", "broken"),
    [
        ((100.5, 100.9), (), set()),
        ((100.9, 101.1), (), {"offered"}),
        ((101.1, 101.2), (), {"offered", "given"}),
        ((101.1, 101.2), [(100.0, 100.5)], set()),
        ((101.6, 101.7), [(100.0, 100.5)], {"offered", "given"}),
    ],
)
def test_a_dead_gpu_has_one_second_in_which_both_services_run(looks, prober_away, broken):
    withdrawal = Withdrawal(SimpleNamespace(outages={"plugin": (), "prober": prober_away}), 1)
    sound = POD._replace(unit="GPU-2")
    for at, granted in zip(looks, [set(), {POD, sound}], strict=True):
        withdrawal.look(at, {GPU, "GPU-2"}, granted, {0: 100.0}, {GPU: 0, "GPU-2": 1})
    found = list(withdrawal.judge())
    assert {rule for rule, _ in found} == broken
    assert not any("GPU 1" in text for _, text in found)
