"""Pods that the kubelet fails when a GPU is withdrawn under churn. Run `make e2e` first."""

import sys
import tempfile
from pathlib import Path

from tests.support.cluster import Cluster, ClusterAgent
from tests.support.cordon_churn import cordon_under_churn

FAULT = {"withdraw": ("sim", "fault", "--xid=48"), "back": ("sim", "heal")}


def main(rounds):
    with tempfile.TemporaryDirectory(prefix="mgpu", dir="/tmp") as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.up()
            for name, how in (("cordons", {}), ("faults", FAULT)):
                for warn in ("false", "true"):
                    agent = ClusterAgent(cluster)
                    try:
                        ends = cordon_under_churn(
                            cluster, agent.start(WARN_SCHEDULER=warn), rounds, **how
                        )
                        print(f"{rounds} {name}, WARN_SCHEDULER={warn}: {ends}", flush=True)
                        cluster.remove_workloads()
                    finally:
                        agent.log.unlink()
                        agent.close()
        finally:
            cluster.down()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
