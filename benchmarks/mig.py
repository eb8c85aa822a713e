"""Time the solver, and a MIG job from enqueue to the kubelet having the new units.

The second part runs on the real kubelet, so run `make e2e` first. It needs root.
"""

import random
import statistics
import time
from contextlib import suppress

import redis
from rq import Queue

from benchmarks.stage import cluster_node
from common.placement.mig_solver import DoesNotFit, plan
from tests.support.hardware import simulated
from tests.support.layouts import MIG_MODELS, device, random_case, with_layout
from tests.support.waiting import wait_for, wait_until_equal


def time_solver():
    for model in MIG_MODELS:
        dice, times = random.Random(1), []
        for _ in range(2000):
            present, busy, wish = random_case(model, dice)
            gpu, busy_ids = with_layout(model, present), {device(*place) for place in busy}
            began = time.process_time()
            with suppress(DoesNotFit):
                plan(gpu, wish, busy_ids)
            times.append((time.process_time() - began) * 1000)
        print(f"solver, {model}: p50 {statistics.median(times):.2f} ms, worst {max(times):.1f} ms")


def driver_times(folder, wishes):
    """What the simulated driver itself takes for each change, with no agent around it."""
    backend, machine = simulated(folder, "8xa100-40gb")
    uuid, times = machine.state().gpus[0].uuid, []
    for wish in (wishes[-1], *wishes):
        steps, began = plan(backend.partitioning(uuid), wish, set()).steps, time.monotonic()
        for step in steps:
            backend.take_step(uuid, step)
            if step.kind == "enable":
                backend.partitioning(uuid)
        times.append(time.monotonic() - began)
    return times[1:]


def time_jobs(cluster, agent):
    connection = redis.Redis(unix_socket_path=str(agent.state_dir / "redis.sock"))
    queue = Queue("microgpu:node1", connection=connection, serializer="json")
    recuts = [{"3g.20gb": 1, "1g.5gb": 3}, {"2g.10gb": 3}] * 10
    for name, wishes in (("recut", recuts), ("change of mode", [None, {"2g.10gb": 3}] * 5)):
        times = []
        for wish in wishes:
            wait_until_equal(cluster.allocatable, len(cluster.offered()))  # as on a quiet node
            before, began = cluster.offered(), time.monotonic()
            job = queue.enqueue("microgpu.mig_apply", layouts={"0": wish})
            count = sum(wish.values()) if wish else 1
            wait_for("the new units", lambda b=before, n=count: len(cluster.offered() - b) == n)
            times.append(time.monotonic() - began)
            wait_for("the job's end", lambda j=job: j.get_status() == "finished")
        middle, worst = statistics.median(times), max(times)
        driver = statistics.median(driver_times(cluster.folder / "alone", wishes))
        print(f"{name}: p50 {middle:.2f} s, worst of {len(times)} {worst:.2f} s", end="; ")
        print(f"of that the driver's {driver:.2f} s")


def main():
    time_solver()
    with cluster_node() as (agent, cluster):
        agent.start().cli("mig", "apply", "7g.40gb", "--gpu", 0)
        wait_until_equal(lambda: len(cluster.offered()), 8)
        time_jobs(cluster, agent)


if __name__ == "__main__":
    main()
