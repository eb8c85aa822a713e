"""Cordon GPUs under a stream of pods. The test and the benchmark share this."""

import json
import subprocess
import sys
from contextlib import contextmanager

from tests.support.waiting import wait_for, wait_until_equal


@contextmanager
def churning(cluster):
    """It yields a dict, which at the end counts the pods by how they ended."""
    command, ends = cluster.command(sys.executable, "-m", "tests.support.churn"), {}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as churn:
        try:
            yield ends
        finally:
            ends.update(json.loads(churn.communicate(timeout=60)[0]))


def cordon_under_churn(
    cluster, agent, rounds, withdraw=("cordon", "node1"), back=("uncordon", "node1")
):
    with churning(cluster) as ends:
        for number in range(rounds):
            gpu = str(number % 8)
            wait_for("a full node", lambda: len(agent.ledger()) >= 7, 60)
            agent.cli(*withdraw, gpu)
            wait_until_equal(cluster.allocatable, 7)
            # Until the GPU's pod and a whole node of others have come and gone.
            before = len(agent.events("Released"))
            wait_for("pods to end", lambda n=before: len(agent.events("Released")) >= n + 10, 90)
            agent.cli(*back, gpu)
            wait_until_equal(cluster.allocatable, 8)
    return ends
