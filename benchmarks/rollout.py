"""`make rollout`: how long a real kubelet is without the plugin in a rolling update."""

import statistics
import sys

from tests.support.chart import CHART, helm
from tests.support.cluster import running_cluster
from tests.support.installation import Installation
from tests.support.kubelet_log import absences
from tests.support.waiting import wait_for


def gap_of_one_update(release):
    log = release.cluster.dir / "log/kubelet.log"
    before = len(absences(log))
    release.kubectl("rollout", "restart", "daemonset/microgpu-agent")
    wait_for("the new plugin's list", lambda: absences(log)[before:], 120)
    release.wait_until_sound()
    return sum(absences(log)[before:])


def main(updates):
    with running_cluster() as cluster:
        release = Installation(cluster)
        # DRA first: turned on over a pod that has only just got ready, it can stall the rollout.
        for name, has_dra in (("two pods, with DRA", True), ("one pod at a time", False)):
            words = "--install", CHART, "--create-namespace"
            helm(cluster, "upgrade", *words, simulate="8xa100-40gb", dra={"enabled": has_dra})
            release.name_the_redis()
            release.wait_until_sound()
            gaps = sorted(gap_of_one_update(release) for _ in range(updates))
            each = ", ".join(f"{gap:.2f}" for gap in gaps)
            print(f"{name}: p50 {statistics.median(gaps):.2f} s; {each}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
