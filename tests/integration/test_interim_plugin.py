"""The agent serves from the plugin's snapshot before it imports the other services."""

import json
import socket
import sys
from dataclasses import replace

from common.config.settings import Settings
from common.simulator.machine import Machine
from services.agent.early_start import current_offer
from tests.support.agent import RESOURCE
from tests.support.waiting import wait_for, wait_until_equal

# `microgpu agent`, which stops before its first slow import for as long as a file exists.
HELD_UP = """
import os, sys, time

SLOW = {"redis", "yaml", "pynvml", "prometheus_client", "common.kube", "common.hardware.detect"}
flag, life = sys.argv.pop(1), float(sys.argv.pop(1))
def wait(event, arguments):
    while event == "import" and arguments[0] in SLOW and os.path.exists(flag):
        open(f"{flag}.reached", "w").close()
        time.sleep(0.01)
sys.addaudithook(wait)

from services.cli.main import main
from services.plugin import interim
interim.LIFE_SECONDS, interim.HANDOVER_SECONDS = life, 600
main()
"""


def hold_up(node, life=600):
    """The file that holds the next agent up, and the one that it makes once it waits."""
    flag = node.folder / "wait"
    flag.touch()
    node.command = lambda *words: [sys.executable, "-c", HELD_UP, flag, str(life), *words]
    return flag, node.folder / "wait.reached"


def test_it_serves_before_the_slow_imports_and_hands_its_calls_over(running):
    running.cli("cordon", "node1", 0)
    running.wait_for_healthy(3)
    offered, old = running.healthy(), running.kubelet.plugins[RESOURCE]
    running.stop()
    flag, _ = hold_up(running)
    running.launch()
    wait_for("a registration", lambda: running.kubelet.plugins[RESOURCE] is not old)
    wait_until_equal(running.healthy, offered)
    interim, process = running.kubelet.plugins[RESOURCE], running.child("interim")
    assert [device.health for device in interim.lists[0].devices].count("Unhealthy") == 1
    pod = running.admit("a")

    flag.unlink()
    running.wait_until_ready()
    wait_for("its successor", lambda: running.kubelet.plugins[RESOURCE] is not interim)
    wait_until_equal(running.healthy, offered)
    wait_for("its end", lambda: not process.is_running())
    wait_for("its call", lambda: pod.units[0] in str(running.redis.xrange(running.key("claims"))))
    running.wait_for_true_ledger()
    assert "another microgpu plugin" not in running.log.read_text()


def test_it_hears_of_no_fault_and_so_ends_if_no_plugin_comes(running):
    running.cli("cordon", "node1", 0)
    running.wait_for_healthy(3)
    running.stop()
    flag, _ = hold_up(running, life=0.2)
    running.launch()
    wait_for("its reason", lambda: "the interim one ends" in running.log.read_text())
    wait_until_equal(running.child_names, set())
    flag.unlink()
    running.wait_until_ready()
    running.wait_for_healthy(3)


def test_a_plugin_that_dies_during_the_handover_costs_one_line_of_the_log(running):
    running.cli("cordon", "node1", 0)
    running.wait_for_healthy(3)
    running.stop()
    flag, reached = hold_up(running)
    running.launch()
    wait_for("the slow imports", reached.exists)
    process = running.child("interim")
    process.suspend()
    with socket.socket(socket.AF_UNIX) as successor:
        successor.connect(str(running.state_dir / "start.sock"))
    process.resume()
    wait_until_equal(running.child_names, set())
    assert "Traceback" not in running.log.read_text()
    assert "the plugin has not taken over the Allocate calls" in running.log.read_text()
    flag.unlink()
    running.wait_until_ready()
    running.wait_for_healthy(3)


def test_an_agent_that_keeps_refusing_to_start_serves_only_once(running):
    running.cli("cordon", "node1", 0)
    running.stop()
    password = running.folder / "no-password"
    assert running.spawn("agent", f"--redis-password-file={password}").wait(60) == 2
    assert (running.state_dir / "start.sock").exists()
    flag, reached = hold_up(running)
    running.launch()
    wait_for("the slow imports", reached.exists)
    assert running.children() == []
    flag.unlink()
    running.wait_until_ready()
    assert not (running.state_dir / "start.sock").exists()


def test_a_snapshot_that_may_be_out_of_date_is_left_to_the_plugin_that_can_ask_redis(running):
    folder = running.state_dir
    settings = Settings(node_name="node1", state_dir=folder, simulate=running.env["SIMULATE"])
    running.cli("cordon", "node1", 0)
    running.wait_for_healthy(3)
    held, sound = running.uuid(0), running.uuid(1)
    assert current_offer(settings) is None, "an agent runs"
    running.stop()
    assert list(current_offer(settings).withdrawn) == [held]
    assert current_offer(replace(settings, volcano=True)) is None

    for name, change in (
        ("plugin.json", lambda data: data["holds"].update(holds=[])),
        ("worker.json", lambda data: data["applied"]["assignments"].pop(sound)),
        ("prober.json", lambda data: data["cards"][sound]["health"].update(state="unhealthy")),
        ("prober.json", lambda data: data["epoch"].update(driver_load="later")),
    ):
        text = (folder / name).read_text()
        change((stored := json.loads(text))["data"])
        (folder / name).write_text(json.dumps(stored))
        assert current_offer(settings) is None, name
        (folder / name).write_text(text)

    texts = {name: (folder / name).read_text() for name in ("plugin.json", "worker.json")}
    for name, text in texts.items():
        sharing = (stored := json.loads(text))["data"]["applied"]["assignments"][sound]["cut"]
        sharing.update(mode="replicas", units=2, mps=True)
        (folder / name).write_text(json.dumps(stored))
    assert current_offer(settings) is None, "its MPS daemon may be gone"
    for name, text in texts.items():
        (folder / name).write_text(text)

    boot_id = Machine(folder).tree.root / "proc/sys/kernel/random/boot_id"
    boot = boot_id.read_text()
    boot_id.write_text("another")
    assert current_offer(settings) is None
    boot_id.write_text(boot)
    assert current_offer(settings)
    running.cli("sim", "reload-driver")
    assert current_offer(settings) is None
