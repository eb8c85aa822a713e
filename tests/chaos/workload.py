"""Pods of every kind, which come and go."""

import itertools
import json
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from tests.chaos.api import ApiAway
from tests.chaos.claims import HAMI, TEMPLATES
from tests.support.cluster import asking, pod_spec
from tests.support.planner import mig
from tests.support.waiting import wait_for

WHOLE, MIG, REPLICA, MEMORY, MPS = (
    f"example.com/{name}" for name in ("whole", "mig", "replica", "memory", "mps")
)
PLANNED = mig("1g.5gb"), mig("3g.20gb")
EXCLUSIVE = (WHOLE, MIG, *TEMPLATES, *PLANNED)
HAMI_LIMITS, HAMI_PODS_A_GPU = {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 15_000}, 2
MOST_PODS = 14
UID = {"name": "CHAOS_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}

# By kind: each container's name, resource, count and seconds of life.
KINDS = {
    "exclusive": [("main", WHOLE, 1, None)],
    "multi-gpu": [("main", WHOLE, 2, None)],
    "init": [("init", WHOLE, 1, 0.5), ("main", WHOLE, 1, None)],
    "init-mig": [("init", MIG, 2, 0.5), ("main", MIG, 1, None)],
    "sidecar": [("sidecar", MIG, 1, None), ("main", WHOLE, 1, None)],
    "short": [("main", WHOLE, 1, 1)],
    "short-mig": [("main", MIG, 1, 1)],
    "mig": [("main", MIG, 1, None)],
    "replica": [("main", REPLICA, 1, None)],
    "memory": [("main", MEMORY, 3, None)],
    "mps": [("main", MPS, 1, None)],
}
# Only the scheduler can place these. For a claim, the resource is its template.
SCHEDULED_KINDS = {
    "claim": [("main", "gpu", 1, None)],
    "cut-small": [("main", "small", 1, None)],
    "cut-large": [("main", "large", 1, None)],
    "cut-short": [("main", "large", 1, 1)],
    "hami": [("main", HAMI, 1, None)],
    "hami-short": [("main", HAMI, 1, 2)],
    "planned-small": [("main", PLANNED[0], 2, None)],
    "planned-large": [("main", PLANNED[1], 1, None)],
}


def _container(pod, name, resource, count, seconds, stubborn):
    on_term = ":" if stubborn else "exit 0"
    lasting = f"trap '{on_term}' TERM; while :; do sleep 3600 & wait; done"
    mark = json.dumps([pod, name, resource, not seconds])
    spec = asking(
        resource,
        count,
        name=name,
        script=f"sleep {seconds}; exit 0" if seconds else lasting,
        env=[{"name": "CHAOS_CONTAINER", "value": mark}, UID],
        **({"restartPolicy": "Always"} if name == "sidecar" else {}),
    )
    if resource == HAMI:
        return spec | {"resources": {"limits": HAMI_LIMITS}}
    return spec | {"resources": {"claims": [{"name": "gpu"}]}} if resource in TEMPLATES else spec


class Workload:
    def __init__(self, api, dice):
        self.deleted, self.forced, self.created = set(), set(), 0
        self.asked = {}  # by pod: when it was created, and for how many whole GPUs
        self._api, self._dice, self._numbers = api, dice, itertools.count()

    def step(self):
        pods, dice = self._api.pods(), self._dice
        live = []
        for name, pod in sorted(pods.items()):
            if pod["status"]["phase"] in ("Succeeded", "Failed"):
                self._api.delete(name)  # not noted: it had ended before
            elif "nodeName" not in pod["spec"] and dice.random() < 0.3:
                self._delete(name, force=False)  # or those that fit nowhere would fill the places
            elif "deletionTimestamp" not in pod["metadata"]:
                live.append(name)
        if live and dice.random() < (len(live) / MOST_PODS) ** 2:
            self._delete(dice.choice(live), force=dice.random() < 0.3)
        if len(live) < MOST_PODS:
            # Some go past the scheduler, and so past its warning of a hold.
            self._create(dice.choice(list(KINDS | SCHEDULED_KINDS)), bound=dice.random() < 0.4)

    def top_up(self, world):
        """Start a few that fit, since most that are drawn blindly find no room."""
        taken = {(grant.resource, grant.unit) for grant in world.grants}
        free = Counter(resource for resource, _ in world.offered - taken)
        for kind in ["mig", *self._dice.sample(list(KINDS), 4)]:
            needs = Counter()
            for _, resource, count, _ in KINDS[kind]:
                needs[resource] += count
            if needs <= free:
                free -= needs
                self._create(kind, bound=True)
        for kind in ["hami", "hami", *self._dice.sample(list(SCHEDULED_KINDS), 3)]:
            self._create(kind, bound=False)

    def ask_for_what_is_made_on_demand(self):
        """On an empty node, these fit side by side. The webhook may still be starting."""

        def create(kind):
            with suppress(ApiAway):
                return self._create(kind, bound=False)

        kinds = "cut-large", "hami", "planned-small", "planned-large"
        return {wait_for(f"the API server to take {kind}", partial(create, kind)) for kind in kinds}

    def clear(self):
        for name in self._api.pods():
            self._delete(name, force=False)

    def _delete(self, name, force):
        # Noted first: a frozen API server may do it after we have given up.
        self.deleted.add(name)
        if force:
            self.forced.add(name)
        self._api.delete(name, force)

    def try_to_get(self, resource, count, seconds=1):
        """Wait until the kubelet has admitted or refused a pod."""

        def is_decided():
            status = self._api.pods()[name]["status"]
            return status["phase"] == "Failed" or "containerStatuses" in status

        name = self._create("greedy", bound=True, rows=[("main", resource, count, seconds)])
        wait_for(f"the kubelet's word on {name}", is_decided, 60)

    def _create(self, kind, bound, rows=None):
        name = f"{kind}-{self._api.node[-1]}{next(self._numbers):04}"
        rows, stubborn = rows or (KINDS | SCHEDULED_KINDS)[kind], self._dice.random() < 0.3
        self.asked[name] = time.monotonic(), sum(n for _, of, n, _ in rows if of == WHOLE)
        *first, main = (_container(name, *row, stubborn) for row in rows)
        spec = pod_spec(main, initContainers=first, restartPolicy="Never", hostNetwork=True)
        if rows[0][1] in TEMPLATES:
            spec["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": rows[0][1]}]
        if bound and kind not in SCHEDULED_KINDS:
            spec["nodeName"] = self._api.node
        self.created += 1
        self._api.create(name, spec)
        return name
