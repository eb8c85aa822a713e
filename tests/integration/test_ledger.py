import json
import re

from common.process.heartbeat import SILENCE_SECONDS
from tests.support.agent import RESOURCE, SERVICES, paused
from tests.support.waiting import wait_for, wait_until_equal


def test_a_pod_is_named_and_released_without_an_api_server(running):
    pod = running.admit("a", 1, init_count=2)
    running.wait_for_true_ledger()
    unit = pod.containers[1].units[0]
    entry = running.table("allocations")[f"default/a/main/{unit}"]
    assert entry.pop("since").endswith("Z")
    assert entry == {
        "resource": RESOURCE,
        "device": unit,
        "units": [unit],
        "state": "active",
        "namespace": "default",
        "pod": "a",
        "pod_uid": pod.uid,
        "container": "main",
        "init": False,
        "claim": None,
        **dict.fromkeys(("gpu_group", "fraction", "fraction_mib")),
    }
    assert running.redis.get(running.key("schema")) == "1"
    running.kubelet.finish(pod)
    running.wait_for_true_ledger()
    wait_until_equal(lambda: {event["pod"] for event in running.events("Released")}, {"a"})


def test_the_ledger_outlives_every_process_and_a_wipe(running):
    running.admit("plain", 2)
    running.admit("init-only", 0, init_count=1)
    running.wait_for_true_ledger()
    ledger = running.table("allocations")
    for name in (*SERVICES, "redis"):
        running.kill(name)
        running.wait_until_ready()
        assert running.table("allocations") == ledger
    running.redis.flushall()
    wait_until_equal(lambda: running.table("allocations"), ledger)
    running.stop()
    for path in running.state_dir.glob("redis/*/*"):
        path.unlink()
    running.start().wait_for_true_ledger()


def test_a_new_reclaimer_dates_no_pod_by_the_call_of_an_earlier_one(running):
    def dates():
        return {entry["since"] for entry in running.table("allocations").values()}

    first, calls = running.admit("a", 4), running.key("claims")
    wait_for("its call", lambda: running.redis.xlen(calls) == 1)
    ((id, call),) = running.redis.xrange(calls)
    wait_for("it to be matched", lambda: id in running.redis.get(running.key("ledger")))
    running.wait_for_true_ledger()
    running.kubelet.finish(first)
    running.wait_for_true_ledger()
    with paused(running.child("reclaimer")):
        running.admit("b", 4)
        wait_for("its call", lambda: running.redis.xlen(calls) == 2)
        running.redis.xdel(calls, running.redis.xrevrange(calls)[0][0])  # as if yet to be recorded
        running.kill("reclaimer")
    running.wait_for_true_ledger()
    assert json.loads(call["json"])["at"] not in dates()


def test_an_empty_answer_from_a_restarted_kubelet_frees_nothing(running):
    running.admit("a")
    running.wait_for_true_ledger()
    running.kubelet.stop()
    wait_for("a warning", lambda: "nothing is released" in str(running.status()))
    running.kubelet.answers_empty = True
    running.kubelet.start()
    wait_until_equal(lambda: running.status()["warnings"], [])
    assert len(running.ledger()) == 1
    assert running.events("Released") == []


def test_a_kubelet_that_is_slower_than_the_supervisors_patience_is_waited_for(running):
    pod = running.admit("a")
    running.wait_for_true_ledger()
    reclaimer = running.child("reclaimer").pid
    running.kubelet.answer_seconds = SILENCE_SECONDS + 3
    wait_for("a warning", lambda: "the kubelet takes over 2 s" in str(running.status()))
    running.kubelet.finish(pod)

    def released():
        assert running.status()["ready"]
        return not running.ledger()

    wait_for("the release", released, 60)
    running.kubelet.answer_seconds = 0
    wait_until_equal(lambda: running.status()["warnings"], [])
    assert running.child("reclaimer").pid == reclaimer


def test_a_slow_kubelet_still_confirms_a_hold(running):
    running.kubelet.answer_seconds = 2.5
    running.cli("cordon", "node1", "0")
    wait_for("it", lambda: json.loads(running.redis.get(running.key("ledger")))["confirmed_holds"])
    assert re.search(r"warning +kubelet +it took \d+ s", running.cli("doctor"))


def test_the_worker_says_that_it_waits_for_a_slow_kubelet_after_a_start(running):
    running.stop()
    running.kubelet.answer_seconds = 15
    running.launch()
    wait_for("a warning", lambda: "jobs and changes of config wait" in str(running.status()))
    running.kubelet.answer_seconds = 0
    wait_until_equal(lambda: running.status()["warnings"], [], 60)


def test_stray_edits_are_mended(running):
    running.admit("a")
    running.wait_for_true_ledger()
    devices = running.table("devices")
    running.redis.hset(running.key("allocations"), "junk", "{not json")
    running.redis.set(running.key("devices"), "the wrong type")
    assert [row["pod"] for row in running.json("allocations")] == ["a"]
    wait_until_equal(lambda: running.table("devices"), devices)
    wait_for(
        "the junk to go", lambda: not running.redis.hexists(running.key("allocations"), "junk")
    )
    assert len(running.kubelet.plugins[RESOURCE].lists) == 1, "the kubelet saw no change"


def test_a_damaged_snapshot_and_append_only_file_are_kept_aside(running):
    running.admit("a")
    running.wait_for_true_ledger()
    running.stop()
    damaged = [*running.state_dir.glob("*.json"), *running.state_dir.glob("redis/*/*.aof")]
    for path in damaged:
        path.write_text("?garbage\r\n")
    running.start().wait_for_true_ledger()
    running.wait_for_healthy(4)
    kept = {path.name.partition(".corrupt")[0] for path in running.state_dir.glob("*.corrupt-*")}
    assert kept == {"plugin.json", "prober.json", "worker.json", "usage.json", "redis"}
    assert next(running.state_dir.glob("redis.corrupt-*/*/*.aof")).read_text() == "?garbage\n"
    wait_until_equal(lambda: len(running.events("StateFileDamaged")), 5)


def test_an_append_only_file_that_is_only_cut_short_is_used(running):
    running.redis.set("kept", json.dumps(1))
    running.stop()
    with next(running.state_dir.glob("redis/*/*.aof")).open("ab") as file:
        file.write(b"*3\r\n$3\r\nSE")
    assert running.start().redis.get("kept") == "1"


def test_a_pod_that_finished_while_the_agent_was_down_is_released(running):
    pod = running.admit("a")
    running.wait_for_true_ledger()
    running.stop()
    running.kubelet.finish(pod)
    running.start().wait_for_true_ledger()
