"""Inspect the node's pods each time that the ledger is new."""

from collections.abc import Iterable, Mapping

from common.kube.api import ApiServer
from common.model.advertised import Advertised
from common.model.allocation import Allocation
from common.model.device import Epoch
from common.model.shares import pod_shares
from common.process.service import Service
from common.store import keys
from common.store.node import View
from services.reclaimer.ledger.claims import admin_access
from services.reclaimer.ledger.evidence import KubeletSnapshot
from services.reclaimer.remediation.idleness import Idleness
from services.reclaimer.remediation.leftovers import Leftovers
from services.reclaimer.remediation.problems import (
    find_misfits,
    find_misplaced,
    find_on_dead_devices,
    find_overuse,
    find_stranded,
    find_without_runtime_class,
    on_replaced_driver,
)
from services.reclaimer.remediation.refused_claims import find_refused, ready_again, unheard
from services.reclaimer.remediation.remediator import PodRemediator
from services.reclaimer.remediation.retries import Retries


class Inspection:
    """Runs every check of the node's pods, and hands the problems to the remediator."""

    def __init__(self, service: Service, api: ApiServer | None) -> None:
        self._service = service
        self.leftovers = Leftovers(service)
        self.idleness = Idleness()
        self._retries = Retries(api)
        self.epoch: Epoch | None = None  # in which the ledger was last inspected
        self._remediator = PodRemediator(service, api)
        # Only a device that we once saw can have vanished: another plugin's unit IDs name none.
        self._once_seen: set[str] = set()

    @property
    def is_waiting(self) -> bool:
        """Whether something was found that must be checked again soon."""
        return self.leftovers.has_suspects or self._remediator.is_waiting

    def inspect(
        self,
        view: View,
        snapshot: KubeletSnapshot,
        before: Mapping[str, Allocation],
        allocations: Mapping[str, Allocation],
        resources: frozenset[str],
        watches_pods: bool,
    ) -> None:
        """Check the pods against the new ledger, once the hardware and the pools are known."""
        self._once_seen |= {entry.device for entry in before.values() if entry.state == "active"}
        self._once_seen &= {entry.device for entry in allocations.values()}
        inventory, applied = view[keys.INVENTORY], view[keys.APPLIED]
        advertised = view[keys.ADVERTISED]
        self._report_new_driver(view, (a for key, a in allocations.items() if key in before))
        has_probed = inventory and inventory.driver_version and inventory.hardware_changed
        if not (inventory and has_probed and applied and advertised):
            self.idleness.forget()
            return
        settings, devices, pods = self._service.settings, view[keys.DEVICES], snapshot.api_pods
        entries, readings = allocations.values(), view[keys.READINGS]
        prepared, published = view[keys.PREPARED_CLAIMS], view[keys.PUBLISHED]
        if snapshot.listing and (prepared or not applied.through("dra")):
            admins = admin_access(prepared, pods) if prepared else set()
            self.leftovers.update(
                devices, readings, entries, snapshot, admins, _held_by_jobs(advertised)
            )
        prober = view[keys.SERVICES].get("prober")
        live = readings if prober and prober.is_live(snapshot.now) else {}
        self.idleness.look(entries, pods, applied, live, snapshot.now)
        vanished, silent = self._once_seen - devices.keys(), inventory.unidentified
        problems = [
            *find_stranded(pods, allocations, vanished, silent, resources, settings.clean_up_pods),
            *find_misfits(pods, entries, applied),
            *find_misplaced(pods, entries, devices),
            *find_without_runtime_class(pods, entries, devices, inventory),
            *find_overuse(pods, pod_shares(entries, applied, readings), applied, devices),
            *find_on_dead_devices(pods, entries, view[keys.VERDICTS], devices, settings.auto_evict),
            *self.idleness.problems(pods if watches_pods else {}, devices),
        ]
        if prepared and published:
            problems += find_refused(prepared, published, pods, devices)
            ready = ready_again(prepared, published, entries, pods)
            self._retries.ask(ready | unheard(prepared, pods))
        can_serve = any(n.healthy and n.registered for n in advertised.resources.values())
        self._remediator.act_on(problems, can_serve, snapshot)

    def _report_new_driver(self, view: View, allocations: Iterable[Allocation]) -> None:
        if (inventory := view[keys.INVENTORY]) is None:
            return
        before, self.epoch = self.epoch or inventory.epoch, inventory.epoch
        pods = on_replaced_driver(allocations, view[keys.DEVICES], before, inventory)
        for (namespace, pod), uid in pods.items():
            message = (
                f"the driver was unloaded or replaced under {namespace}/{pod}, whose containers "
                "keep its old files; restart them, or delete the pod"
            )
            about = {"namespace": namespace, "pod": pod, "pod_uid": uid}
            self._service.event("PodLostDriver", message, "warning", **about)


def _held_by_jobs(advertised: Advertised) -> set[str]:
    return {id for hold, devices in advertised.holds.items() if "/job " in hold for id in devices}
