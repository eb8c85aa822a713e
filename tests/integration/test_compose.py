from pathlib import Path

import yaml

from tests.support.agent import Agent, microgpu
from tests.support.waiting import wait_for

COMPOSE = yaml.safe_load((Path(__file__).parents[2] / "deploy/compose.yaml").read_text())


def test_its_commands_make_a_live_system_as_plain_processes(folder):
    node = Agent(folder, "compose")
    try:
        for service in COMPOSE["services"].values():
            variables = service["environment"].items()
            node.env |= {name: value.replace("/node", str(folder)) for name, value in variables}
            node.spawn(*(word.replace("0.0.0.0", "127.0.0.1") for word in service["command"]))
        wait_for("a ready node", lambda: node.get("/ready")[0] == 200)
        wait_for("a pod to start", node.ledger)
        wait_for("the dashboard", lambda: "compose" in node.get("/api/v1/fleet", "DASHBOARD")[1])
        wait_for("a pod to end", lambda: node.events("Released"), 60)
    finally:
        node.close()


def test_the_stand_in_keeps_out_of_a_real_kubelets_folder(folder):
    (folder / "pods").mkdir()
    result = microgpu("sim", "kubelet", "--kubelet-dir", folder)
    assert (result.returncode, "may be a real kubelet's" in result.stderr) == (2, True)
    assert [path.name for path in folder.iterdir()] == ["pods"]
