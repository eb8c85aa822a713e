"""`microgpu demo`: the real agent and a real Redis, on simulated GPUs and a stand-in kubelet."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from common.config.settings import OPTIONS, Settings
from common.hardware.simulator import actions
from common.hardware.simulator.machine import Machine
from common.kube.standin import AdmissionError, Pod, StandInKubelet
from common.process.lifetime import die_with
from common.store import keys
from common.store.connection import StoreUnavailable, node_server
from common.store.node import NodeStore
from common.store.program import fetch_redis_server
from services.cli.output import Failure

T = TypeVar("T")
C = TypeVar("C")

SIMULATION = "8xa100-40gb"
RESOURCE = "nvidia.com/microgpu"
STEP_SECONDS = 20.0


def run_demo(say: Callable[[str], None]) -> None:
    fetch_redis_server()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # A long TMPDIR would leave no room for the sockets' paths.
    parent = None if len(tempfile.gettempdir()) < 35 else "/tmp"
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mgpu", dir=parent)))
        demo = Demo(folder, say)
        cleanup.callback(demo.stop)
        try:
            demo.play()
        except (Failure, AdmissionError, StoreUnavailable) as error:
            sys.stderr.write(demo.log.read_text()[-4000:])
            raise Failure(f"the demo failed: {error}; the agent's log is above") from error
    say("Done. The agent and Redis have stopped, and their folder is gone.")


class Demo:
    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self.log = folder / "agent.log"
        self._say = say
        self._settings = settings = Settings(
            node_name="demo",
            state_dir=folder / "state",
            kubelet_dir=folder / "kubelet",
            pod_logs_dir=folder / "logs",
        )
        self._agent = _start_agent(settings, self.log)  # forks, so before gRPC has threads
        self._kubelet = StandInKubelet(settings.kubelet_dir, settings.pod_logs_dir)
        self._store = NodeStore(node_server(settings), settings.node_name)

    def play(self) -> None:
        self._say(f"1. Start the agent and its Redis on {SIMULATION}, beside a stand-in kubelet")
        self._kubelet.start()
        self._observe("the kubelet was offered 8 healthy GPUs", lambda: self._healthy() == 8)
        pod = self._allocate()
        self._kill_the_plugin()
        self._fault()
        self._say("5. Delete the pod")
        self._kubelet.delete(pod)
        self._observe("the ledger is empty", lambda: not self._read(keys.ALLOCATIONS))

    def stop(self) -> None:
        self._agent.terminate()
        try:
            self._agent.wait(STEP_SECONDS)
        except subprocess.TimeoutExpired:
            self._agent.kill()
            self._agent.wait()
        self._kubelet.stop()

    def _allocate(self) -> Pod:
        self._say(f"2. The pod default/trainer asks for 2 of {RESOURCE}")
        pod = self._kubelet.admit("trainer", RESOURCE, 2)
        for name, value in pod.containers[0].reply.envs.items():
            self._say(f"   its container gets {name}={value}")
        self._observe(
            "Redis names the pod:",
            lambda: (
                {(a.pod_uid, a.device) for a in self._read(keys.ALLOCATIONS).values()}
                == {(pod.uid, unit) for unit in pod.units}
            ),
        )
        for key in sorted(self._read(keys.ALLOCATIONS)):
            self._say(f"     {key}")
        return pod

    def _kill_the_plugin(self) -> None:
        report = self._wait("the plugin to report", lambda: self._read(keys.SERVICES).get("plugin"))
        ledger, connection = self._read(keys.ALLOCATIONS), self._kubelet.plugins[RESOURCE]
        self._say(f"3. Kill the plugin (process {report.pid}) with SIGKILL")
        os.kill(report.pid, signal.SIGKILL)
        self._observe(
            "a new plugin has registered and sent all 8 GPUs",
            lambda: self._kubelet.plugins[RESOURCE] is not connection and self._healthy() == 8,
        )
        self._observe("the ledger is unchanged", lambda: self._read(keys.ALLOCATIONS) == ledger)

    def _fault(self) -> None:
        machine = Machine(self._settings.state_dir)
        gpu = self._read(keys.DEVICES)[self._kubelet.free(RESOURCE)[0]]
        self._say(f"4. GPU {gpu.index} has a double-bit memory error, and is then reset")
        with machine.change() as state:
            actions.raise_xid(state, gpu.index, 48)
        self._observe(
            "the kubelet has withdrawn it, and no other",
            lambda: self._healthy() == 7 and gpu.id not in self._kubelet.healthy(RESOURCE),
        )
        health = self._read(keys.HEALTH)[gpu.id]
        self._say(f"   Redis says why: {health.reason}; {health.next_action}")
        with machine.change() as state:
            actions.heal(state, gpu.index)
        self._observe("after the reset it is offered again", lambda: self._healthy() == 8)

    def _healthy(self) -> int:
        return len(self._kubelet.healthy(RESOURCE))

    def _read(self, key: keys.Key[C]) -> C:
        return self._store.read(key)[key]

    def _observe(self, fact: str, holds: Callable[[], object]) -> None:
        began = time.monotonic()
        self._wait(f'"{fact}"', holds)
        self._say(f"   [{(time.monotonic() - began) * 1000:4.0f} ms] {fact}")

    def _wait(self, what: str, probe: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + STEP_SECONDS
        while not (result := probe()):
            if self._agent.poll() is not None:
                raise Failure(f"the agent exited with status {self._agent.returncode}")
            if time.monotonic() > deadline:
                raise Failure(f"waited {STEP_SECONDS:g} s in vain for {what}")
            time.sleep(0.005)
        return result


def _start_agent(settings: Settings, log: Path) -> subprocess.Popen[bytes]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    # The user's own variables could point the demo at a real cluster.
    ours = {option.variable for option in OPTIONS.values()} | {"KUBERNETES_SERVICE_HOST"}
    environment = {name: value for name, value in os.environ.items() if name not in ours} | {
        "SIMULATE": SIMULATION,
        "NODE_NAME": settings.node_name,
        "STATE_DIR": str(settings.state_dir),
        "KUBELET_DIR": str(settings.kubelet_dir),
        "POD_LOGS_DIR": str(settings.pod_logs_dir),
        "HTTP_HOST": "127.0.0.1",
        "HTTP_PORT": str(port),
    }
    parent = os.getpid()
    with log.open("wb") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "services.cli", "agent"],
            env=environment,
            stdout=output,
            stderr=output,
            preexec_fn=lambda: die_with(parent),
        )
