import json
import re
import subprocess
import sys
from functools import partial

from tests.support.agent import MICROGPU, RESOURCE, clean_environment
from tests.support.cluster import asking, container, pod_spec
from tests.support.waiting import wait_for, wait_until_equal

MEMORY = "nvidia.com/gpu-mem"


def inside(cluster, agent, *words, **variables):
    """The command beside the API server, with the agent's settings."""
    settings = [f"{name}={value}" for name, value in (agent.env | variables).items()]
    command = cluster.command("env", *settings, MICROGPU, *words, "-o", "json")
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def test_why_names_each_cause_and_labels_follow_mig(cluster, agent, request):
    def expect(pod, cause, words, *containers, **fields):
        if containers:
            cluster.create("Pod", pod, pod_spec(*containers, **fields))

        def first():
            found = inside(cluster, agent, "why", pod)
            reason = (found["reasons"] or found["nodes"]["node1"])[0]
            return reason if reason["cause"] == cause and words in reason["message"] else None

        return wait_for(f"{cause} for {pod}", first)["message"]

    def labels():
        return cluster.get("node", "node1")["metadata"]["labels"]

    cluster.kubectl("label", "node", "node1", "nvidia.com/gpu.machine=by-hand")
    request.addfinalizer(partial(cluster.kubectl, "label", "node/node1", "nvidia.com/gpu.machine-"))
    agent.configure(
        {"resource": "nvidia.com/mig-{profile}"},
        {"resource": RESOURCE, "devices": [0, 1, 2]},
        {"resource": MEMORY, "devices": [3, 4], "memoryUnit": "4GiB"},
    ).launch(SIMULATE="6xa100-40gb")
    wait_until_equal(lambda: (cluster.allocatable(), cluster.allocatable(MEMORY)), (3, 18), 60)
    for name, wish in (
        ("holder", container()),
        ("m1", asking(MEMORY, 5)),
        ("m2", asking(MEMORY, 5)),
    ):
        cluster.start_pod(name, wish)
    expect("holder", "allocated", "main has GPU")
    expect("typo", "no-such-resource", f"nearest name is {RESOURCE}", asking("nvidia.com/mikrogpu"))
    expect("three", "taken", "default/holder", container(gpus=3))
    expect("picky", "selector", "pool=big", container(), nodeSelector={"pool": "big"})
    expect("wide", "fragmented", "single GPU", asking(MEMORY, 6))

    held = next(device for pod, _, device in agent.ledger() if pod == "holder")
    spare = [index for index in range(3) if agent.uuid(index) != held]
    agent.cli("cordon", "node1", spare[0], "--reason", "a fan")
    wait_until_equal(cluster.allocatable, 2)
    expect("two", "hold", "a fan", container(gpus=2))
    agent.cli("sim", "fault", spare[0], "--xid", 48)
    expect("two", "fault", "XID 48")

    assert labels()["nvidia.com/gpu.count"] == "6"
    advice = expect("sliced", "mig-profile", "--gpu 5 2g.10gb=1`", asking("nvidia.com/mig-2g.10gb"))
    agent.cli(*advice.split("`")[1].split()[1:])
    cluster.wait_for_phase("sliced", "Running")
    wait_until_equal(lambda: labels().get("nvidia.com/mig-2g.10gb.count"), "1")

    cluster.kubectl("taint", "node", "node1", "repair=yes:NoSchedule")
    expect("late", "taint", "repair=yes:NoSchedule", container())
    cluster.kubectl("taint", "node", "node1", "repair-")

    agent.stop()
    agent.launch(NODE_LABELS="false")
    wait_until_equal(lambda: [k for k in labels() if "nvidia" in k], ["nvidia.com/gpu.machine"])


def test_doctor_finds_nothing_on_a_sound_node_and_each_planted_fault(cluster, agent):
    def troubles(**variables):
        findings = inside(cluster, agent, "doctor", **variables)
        found = [f for f in findings if f["state"] in ("warning", "problem")]
        assert all(finding["fix"] for finding in found)
        return {finding["check"] for finding in found}

    agent.configure({"resource": RESOURCE}).start(DEVICE_LIST_STRATEGY="volume-mounts")
    root = agent.state_dir / "sim/root"
    toolkit = root / "etc/nvidia-container-runtime/config.toml"
    toolkit.parent.mkdir()
    closed = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
    toolkit.write_text(closed + "accept-nvidia-visible-devices-as-volume-mounts = true\n")
    assert troubles() == set()

    toolkit.write_text("")
    (root / "etc/containerd/config.toml").write_text(
        "version = 2\n[plugins.cri]\nruntimes.nvidia = {}\n"
    )
    (root / "dev/char").rename(root / "dev/char-old")
    (root / "dev/char").touch()
    (agent.folder / "config.yaml").write_text("version: 1\npols: []\n")
    cluster.kubectl("create", "serviceaccount", "weak")
    token = cluster.kubectl("create", "token", "weak").strip()
    weak = re.sub(
        "{client-cert.*?}", f"{{token: {token}}}", (cluster.dir / "kubeconfig").read_text()
    )
    (cluster.dir / "weak").write_text(weak)
    planted = {"isolation", "runtime", "dev-char", "config", "rbac", "cluster-redis"}
    variables = {"KUBECONFIG": cluster.dir / "weak", "CLUSTER_REDIS_URL": "redis://127.0.0.1:1"}
    assert troubles(**variables) - {"agent"} == planted

    command = cluster.command(sys.executable, "-m", "tests.support.rival", RESOURCE, "theirs")
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        wait_for("the rival", lambda: "rival" in troubles(), 90)
    agent.cli("sim", "reload-driver", "--version", "590.44.01", "--library-only")
    assert "driver" in troubles()
