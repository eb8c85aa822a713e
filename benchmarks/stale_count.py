"""Pods that the kubelet fails when a GPU is withdrawn under churn. Run `make e2e` first."""

import sys

from benchmarks.stage import cluster_node
from tests.support.cordon_churn import cordon_under_churn

FAULT = {"withdraw": ("sim", "fault", "--xid=48"), "back": ("sim", "heal")}


def main(rounds):
    for name, how in (("cordons", {}), ("faults", FAULT)):
        for warn in ("false", "true"):
            with cluster_node() as (agent, cluster):
                ends = cordon_under_churn(cluster, agent.start(WARN_SCHEDULER=warn), rounds, **how)
                print(f"{rounds} {name}, WARN_SCHEDULER={warn}: {ends}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
