"""Time an XID from the simulated driver to the kubelet's stream, with 24 replicas a GPU."""

import statistics
import tempfile
import time
from pathlib import Path

from common.hardware.simulator import actions
from common.hardware.simulator.machine import Machine
from common.kube.standin import StandInKubelet
from tests.support.agent import RESOURCE, Agent
from tests.support.waiting import wait_for

ROUNDS = 40


def time_fault(machine, kubelet, index):
    wait_for("all units", lambda: len(kubelet.healthy(RESOURCE)) == 8 * 24)
    time.sleep(0.3)  # as on a quiet node
    with machine.change() as state:
        actions.raise_xid(state, index, 119)
    wait_for("the withdrawal", lambda: len(kubelet.healthy(RESOURCE)) == 7 * 24)
    # The driver's state appears with a rename, which sets the file's ctime.
    took = kubelet.plugins[RESOURCE].listed_at - (machine.folder / "machine.json").stat().st_ctime
    with machine.change() as state:
        actions.heal(state, index)
    return took * 1000


def main():
    with tempfile.TemporaryDirectory(prefix="mgpu", dir="/tmp") as folder:
        agent = Agent(Path(folder))
        kubelet = StandInKubelet(agent.folder / "kubelet", agent.folder / "logs")
        kubelet.start()
        try:
            agent.configure({"resource": RESOURCE, "replicas": 24}).start(SIMULATE="8xa100-40gb")
            times = [time_fault(Machine(agent.state_dir), kubelet, n % 8) for n in range(ROUNDS)]
            print(f"p50 {statistics.median(times):.1f} ms; worst of {ROUNDS} {max(times):.1f} ms")
        finally:
            agent.log.unlink(missing_ok=True)
            agent.close()
            kubelet.stop()


if __name__ == "__main__":
    main()
