import json
import signal
import socket

from services.agent.redis_probe import START_SECONDS, RedisProbe
from services.agent.supervisor import pause_after
from tests.support.agent import SERVICES, is_running
from tests.support.waiting import wait_for, wait_until_equal


def test_sigterm_stops_everything_and_removes_the_sockets(running):
    children = running.children()
    assert len(children) == 6
    assert running.stop() == 0
    assert not any(map(is_running, children))
    assert not list(running.folder.glob("kubelet/device-plugins/microgpu*"))
    assert not list(running.folder.glob("kubelet/device-plugins/.microgpu/*"))
    assert not (running.state_dir / "redis.sock").exists()


def test_sigkill_leaves_no_orphan_and_a_new_agent_starts(running):
    children = running.children()
    running.process.kill()
    wait_for("the children to end", lambda: not any(map(is_running, children)))
    running.start().wait_for_healthy(4)


def test_a_frozen_child_and_a_frozen_redis_are_replaced_and_nothing_else_is(running):
    others = {name: running.child(name).pid for name in SERVICES if name != "mig"}
    frozen = running.child("redis"), running.child("mig")
    for process in frozen:
        process.send_signal(signal.SIGSTOP)
    wait_for("/ready to say why", lambda: "did not answer" in running.get("/ready")[1])
    assert running.get("/health")[0] == 200
    wait_for("both to be killed", lambda: not any(map(is_running, frozen)))
    wait_until_equal(
        lambda: {event["message"] for event in running.events("ServiceRestarted")},
        {"mig was silent for 10 s; restarted", "redis was silent for 10 s; restarted"},
    )
    running.wait_until_ready()
    assert {name: running.child(name).pid for name in others} == others


def test_a_redis_shows_life_while_it_starts_and_while_it_refuses_every_ping(node):
    probe = RedisProbe(node.state_dir / "redis.sock")
    assert probe.shows_life(age=1)
    assert not probe.shows_life(age=START_SECONDS), "its socket is gone for good"
    node.spawn("redis", "serve")
    wait_for("Redis", node.redis.ping)
    node.redis.config_set("requirepass", "so that PING gets an error, as on a full disk")
    wait_for("a reply", lambda: probe.shows_life(age=START_SECONDS))


def test_restarts_back_off(running):
    for _ in range(4):
        running.kill("reporter")
    pauses = [
        line.split()[-2] for line in running.log.read_text().splitlines() if "again in" in line
    ]
    assert pauses == ["0", "0.05", "0.1", "0.2"]
    assert pause_after(10**6) == 5
    wait_until_equal(lambda: running.status()["services"]["reporter"]["restarts"], 4)


def test_json_logs_are_all_json(node):
    node.start(LOG_FORMAT="json").kill("redis")
    node.stop()
    lines = [json.loads(line) for line in node.log.read_text().splitlines()]
    assert {"agent", "plugin", "prober"} <= {line["service"] for line in lines}


def test_each_service_runs_alone_in_any_order(node):
    processes = [node.spawn(name) for name in reversed(SERVICES)]
    node.spawn("redis", "serve")
    node.wait_for_healthy(4)
    node.admit("a")
    node.wait_for_true_ledger()
    node.cli("sim", "reload-driver", "--version", "590.1")
    wait_until_equal(lambda: node.status().get("driver_version"), "590.1")
    for process in processes:
        process.terminate()
    assert [process.wait(30) for process in processes] == [0] * 5


def test_a_sidecars_redis_is_used(node):
    node.spawn("redis", "serve")
    wait_for("Redis", node.redis.ping)
    node.start()
    wait_until_equal(lambda: len(node.children()), 5)


def test_a_restarted_child_that_cannot_start_does_not_stop_the_plugin(running):
    plugin, reporter = running.child("plugin"), running.child("reporter")
    running.process.send_signal(signal.SIGSTOP)
    reporter.kill()
    wait_for("the port to be free", lambda: running.get("/health")[0] is None)
    with socket.create_server(("127.0.0.1", int(running.env["HTTP_PORT"]))):
        running.process.send_signal(signal.SIGCONT)
        wait_for("the cause", lambda: "could not start (cannot listen" in running.log.read_text())
    running.wait_until_ready()
    assert running.child("plugin") == plugin
