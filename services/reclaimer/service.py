"""The reclaimer's loop."""

import time
from collections import defaultdict
from collections.abc import Mapping

from common.config.limits import require_socket_path
from common.config.settings import Settings
from common.kube.api import find_api_server
from common.kube.object_cache import watch_labels
from common.kube.pod_cache import PodCache, watch_pods
from common.kubelet import kubelet_files
from common.kubelet.pod_resources import SLOW_SECONDS, KubeletUnavailable, PodResources
from common.model.advertised import Advertised
from common.model.allocation import AllocateCall, Allocation, LedgerState
from common.model.device import Device, Epoch, family
from common.model.dra_claims import PreparedClaims
from common.model.health import Health
from common.model.pods import ApiPod, PodName, VolcanoAssignment
from common.model.pools import Applied
from common.model.record import utc_now
from common.model.units import UnitOwners
from common.process.service import REST_SECONDS, Service
from common.store import keys
from common.store.node import View
from common.text import by_kai
from common.volcano.assignments import assignment_of, live_assignments
from services.reclaimer.ledger.claims import ClaimSource, kept_claims, read_claims
from services.reclaimer.ledger.device_plugin import DevicePluginSource
from services.reclaimer.ledger.evidence import (
    EMPTY_SECONDS,
    KubeletRun,
    KubeletSnapshot,
    PodHistory,
)
from services.reclaimer.ledger.holds import (
    confirmed,
    confirmed_by_dra,
    pinned_in_doubt,
    pinned_units,
    shown_since,
)
from services.reclaimer.ledger.kai import KaiFractions
from services.reclaimer.ledger.mps_clients import mps_clients
from services.reclaimer.ledger.reconcile import Scope, busy_devices, reconcile
from services.reclaimer.remediation.inspection import Inspection

INPUT_KEYS = (
    *(keys.INVENTORY, keys.DEVICES, keys.VERDICTS, keys.ADVERTISED, keys.APPLIED),
    *(keys.PREPARED_CLAIMS, keys.PUBLISHED),
)
POLLED_KEYS = (keys.READINGS, keys.SERVICES)  # which change too often to wake the loop
POLL_SECONDS = 1.0  # the kubelet announces no release
EAGER_SECONDS = 0.05  # the kubelet allows all its clients together 100 calls a second
SLOW = (
    f"the kubelet takes over {SLOW_SECONDS:g} s to list its pods and devices, so releases and "
    "holds are late; look at its load, or use fewer, larger units"
)


def check(settings: Settings) -> None:
    """Refuse settings with which the kubelet or the API server could never be asked."""
    require_socket_path(PodResources(settings.kubelet_dir).socket, "--kubelet-dir")
    find_api_server(settings)


def run(service: Service) -> None:
    service.loop(Reclaimer(service).step, wake_on=[*INPUT_KEYS, keys.ALLOCATE_CALLS])


class Reclaimer:
    """Keeps the ledger true to its sources, confirms holds, and has the pods inspected."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._kubelet = PodResources(service.settings.kubelet_dir, while_waiting=self._wait_on)
        self._allocations: Mapping[str, Allocation] | None = None  # None until read from Redis
        self._source = DevicePluginSource()
        self._scope = Scope()
        self._devices: Mapping[str, Device] = {}
        self._epoch: Epoch | None = None
        self._cursor: str | None = None
        self._settled_cursor: str | None = None
        self._shown_holds: dict[str, float] = {}
        self._listed: set[str] | None = set()  # see LedgerState
        self._read_at = 0.0
        self._caught_up_at: float | None = None
        service.is_catching_up = True
        self._pinned: tuple[str, ...] = ()
        self._applied = Applied()
        self._prepared: PreparedClaims | None = None  # kept through a wipe
        api = find_api_server(service.settings)
        self._inspection = Inspection(service, api)
        node = service.settings.node_name
        read_choice = assignment_of if service.settings.volcano else None
        pods = PodCache(read_choice, service.settings.usage_labels)
        self._pods = watch_pods(api, node, service.wake, pods) if api else None
        self._labels = watch_labels(api, node, service.wake) if api else None

    def step(self) -> float | None:
        """One pass of the loop. Returns the seconds until the next, or None for the usual tick."""
        time.sleep(max(0, self._read_at + EAGER_SECONDS - time.monotonic()))
        store = self._service.store
        if self._allocations is None:
            self._allocations = self._restore()
        before = self._allocations
        # The order matters: each of these is read after those whose changes it must already show.
        view = store.read_current(*INPUT_KEYS, *POLLED_KEYS)
        redis_run = store.server.run  # Redis may restart while the kubelet makes us wait
        calls, self._cursor = store.entries(keys.ALLOCATE_CALLS, self._cursor)
        advertised = view[keys.ADVERTISED] or Advertised()
        self._update_scope(view, advertised)
        has_listed = bool(self._pods and self._pods.cache.has_listed)
        snapshot = self._read_kubelet(_of_plugin(before), calls, advertised)

        source = self._source = self._source.after(snapshot, _of_plugin(before), self._scope)
        if not source.calls:
            self._settled_cursor = self._cursor
        claims = self._read_claims(view, before, snapshot)
        sources = source, claims
        granted = reconcile(before, sources, snapshot.api_pods, self._scope, utc_now())
        allocations = self._fractions(snapshot, has_listed).added_to(granted, before)
        of_plugin, shown_holds = _of_plugin(allocations), confirmed(self._shown_holds, snapshot.now)
        # Judged before the view is read again: `claims` must be as new as what `dra` says of them.
        confirmed_holds = self._confirm(shown_holds, view, claims)
        unknown = set() if self._prepared else self._dra_devices()
        searched = tuple(sorted(self._devices.keys() - unknown))
        self._allocations, run = allocations, source.history.run
        self._report(before, allocations, view[keys.VERDICTS])
        if snapshot.took >= SLOW_SECONDS:  # no pod is to be evicted for what has since passed
            view = store.read_current(*INPUT_KEYS, *POLLED_KEYS)
        resources, watches_pods = self._scope.resources, bool(self._pods and not self._pods.trouble)
        self._inspection.inspect(view, snapshot, before, allocations, resources, watches_pods)
        self._pinned = pinned_units(of_plugin.values(), snapshot.api_pods, set(self._pinned))
        in_doubt = pinned_in_doubt(
            snapshot.checkpoint or {}, source.doubtful_units, snapshot.api_pods
        )
        state = LedgerState(
            epoch=self._epoch,
            searched=() if snapshot.checkpoint is None else searched,
            listed_by=run.id if run.has_listed.issuperset(_pods_of(of_plugin)) else "",
            busy=tuple(sorted(busy_devices(allocations, sources, self._devices))),
            init_units=tuple(sorted(in_doubt.union(self._pinned))),
            doubtful=tuple(sorted(UnitOwners(self._devices).group(source.doubtful_units))),
            confirmed_holds=confirmed_holds,
            mps_clients=mps_clients(granted.values(), self._applied),
            leftovers=self._inspection.leftovers.found,
            waiting=claims.waiting,
            podless_claims=claims.podless,
            listed=None if self._listed is None else tuple(sorted(self._listed)),
            calls_settled=self._settled_cursor,
            redis_run=redis_run,
        )
        store.publish(
            keys.ALLOCATIONS.holding(allocations),
            keys.LEDGER.holding(state),
            keys.IDLE.holding(self._inspection.idleness.overdue()),
            keys.POD_LABELS.holding(_labels_of(allocations, snapshot.api_pods)),
            *self._api_contents(),
        )
        self._check_caught_up(snapshot, _pods_of(of_plugin))
        api_trouble = self._api_trouble()
        self._service.warning("api", api_trouble)

        fresh_call = any(snapshot.now - since < POLL_SECONDS for _, since in source.calls)
        unconfirmed = len(shown_holds) < len(advertised.holds)
        # List can be a moment ahead of the checkpoint, which has the UID.
        nameless = any(not a.pod_uid for k, a in allocations.items() if k not in before)
        unlisted = self._listed is not None and self._listed != self._to_be_listed(advertised)
        if snapshot.listing and (fresh_call or unconfirmed or nameless or unlisted):
            return EAGER_SECONDS
        if self._service.is_catching_up:
            return POLL_SECONDS
        is_waiting = self._inspection.is_waiting or api_trouble
        if source.is_settled(snapshot, of_plugin) and not is_waiting:
            return REST_SECONDS
        return POLL_SECONDS if state.busy else None

    def _read_claims(
        self, view: View, before: Mapping[str, Allocation], snapshot: KubeletSnapshot
    ) -> ClaimSource:
        own = [entry for entry in before.values() if entry.claim]
        if applied := view[keys.APPLIED]:  # their units follow from the pools
            kept = self._prepared if applied.through("dra") else None  # or `dra` may have ended
            self._prepared = view[keys.PREPARED_CLAIMS] or kept
        if self._prepared is None:
            return kept_claims(own, snapshot.folders)
        held = published.claims if (published := view[keys.PUBLISHED]) else ()
        is_blind = not self._pods or bool(self._pods.trouble)
        devices, pods = self._devices.keys(), snapshot.api_pods
        return read_claims(self._prepared, held, self._applied, devices, own, pods, is_blind)

    def _fractions(self, snapshot: KubeletSnapshot, has_listed: bool) -> KaiFractions:
        namespace = self._service.settings.kai_namespace
        return KaiFractions(namespace, snapshot, has_listed, self._devices, self._scope, utc_now())

    def _confirm(self, shown: tuple[str, ...], view: View, claims: ClaimSource) -> tuple[str, ...]:
        """The holds that both front ends have carried out."""
        advertised, published = view[keys.ADVERTISED], view[keys.PUBLISHED]
        if not (advertised and view[keys.APPLIED]):
            return ()
        prepared = view[keys.PREPARED_CLAIMS]
        done = {*published.holds} & {*prepared.refused_holds} if published and prepared else ()
        return confirmed_by_dra(shown, advertised.holds, self._dra_devices(), done, claims.claimed)

    def _dra_devices(self) -> set[str]:
        return {id for own in self._applied.through("dra") for id in family(own, self._devices)}

    def _check_caught_up(self, snapshot: KubeletSnapshot, pods: frozenset[PodName]) -> None:
        """Catching up lasts while the ledger may name a pod that ended before our start."""
        if self._service.is_catching_up and snapshot.listing:
            # A listed name may be a new pod's, which takes some seconds to tell.
            self._caught_up_at = self._caught_up_at or snapshot.ended + EMPTY_SECONDS
            all_are_listed = pods.issubset(snapshot.listing.pods)
            self._service.is_catching_up = snapshot.now < self._caught_up_at or not all_are_listed

    def _api_contents(self) -> list[keys.Content]:
        labels = self._labels.cache.labels if self._labels else None
        return [keys.LABELS.holding(labels), keys.CHOICES.holding(self._choices())]

    def _choices(self) -> dict[str, VolcanoAssignment] | None:
        if not (self._service.settings.volcano and self._pods and self._pods.cache.has_listed):
            return None
        return live_assignments(self._pods.cache.pods, (self._allocations or {}).values())

    def _restore(self) -> Mapping[str, Allocation]:
        """Go on from the ledger that an earlier reclaimer left in Redis."""
        view = self._service.store.read(keys.ALLOCATIONS, keys.LEDGER)
        allocations, state = view[keys.ALLOCATIONS], view[keys.LEDGER] or LedgerState()
        self._inspection.leftovers.found = state.leftovers
        self._inspection.epoch = state.epoch
        self._pinned = state.init_units
        self._cursor = self._settled_cursor = state.calls_settled
        run = KubeletRun(state.listed_by, _pods_of(_of_plugin(allocations)))
        self._source = DevicePluginSource(history=PodHistory(run))
        return allocations

    def _api_trouble(self) -> str | None:
        if self._pods and self._pods.trouble:
            return f"cannot watch pods: {self._pods.trouble}"
        if self._labels and self._labels.trouble:
            return f"cannot watch the node: {self._labels.trouble}"
        if self._labels and self._labels.cache.node_is_missing:
            return f"Kubernetes has no node {self._service.settings.node_name}; check --node-name"
        return None

    def _update_scope(self, view: View, advertised: Advertised) -> None:
        resources = self._scope.resources.union(advertised.resources)
        serving, self._applied = self._scope.serving, view[keys.APPLIED] or self._applied
        if inventory := view[keys.INVENTORY]:  # if not, Redis was wiped; what we knew still holds
            self._epoch, self._devices = inventory.epoch, view[keys.DEVICES]
            health = view[keys.VERDICTS]
            if health or not self._devices:  # an older release's inventory has no such key
                serving = frozenset(id for id, known in health.items() if known.runs_work)
        self._scope = Scope(resources, frozenset(self._devices), serving)

    def _read_kubelet(
        self, before: Mapping[str, Allocation], calls: list[AllocateCall], advertised: Advertised
    ) -> KubeletSnapshot:
        service, settings = self._service, self._service.settings
        now = self._read_at = time.monotonic()
        api_pods = self._pods.cache.pods if self._pods else {}
        checkpoint = listing = None
        shown_before, self._shown_holds = self._shown_holds, {}
        listed_before, self._listed = self._listed, None
        try:
            checkpoint = kubelet_files.read_checkpoint(settings.plugin_dir)
            unreadable = None
        except kubelet_files.CheckpointUnreadable as error:
            unreadable = f"{error}; the devices of init containers cannot be seen"
            is_missing = isinstance(error.__cause__, FileNotFoundError)
            if is_missing and not busy_devices(before, [self._source]):
                checkpoint, unreadable = {}, None  # no plugin has ever registered
        try:
            # With small units that answer has megabytes, so it is asked for only until it agrees.
            awaited = advertised.holds.keys() - confirmed(shown_before, now)
            expected = self._to_be_listed(advertised)
            asks = awaited or not expected.issubset(listed_before or ())
            units = self._kubelet.allocatable_units() if asks else set()
            offered = None if units is None else set(map(UnitOwners(self._devices), units))
            self._listed = None if offered is None else expected & offered if asks else expected
            answered = time.monotonic()
            listing = self._kubelet.list()
            if checkpoint is not None and self._devices:  # without them, short IDs name nothing
                self._shown_holds = shown_since(shown_before, advertised.holds, offered, answered)
            service.warning("kubelet", unreadable)
        except KubeletUnavailable as error:
            service.warning("kubelet", f"{error}; nothing is released meanwhile")
        took = time.monotonic() - now
        service.warning("kubelet slow", SLOW if took >= SLOW_SECONDS else None)
        return KubeletSnapshot(
            now=now,
            took=took,
            node=settings.node_name,
            calls=tuple(calls),
            checkpoint=checkpoint,
            listing=listing,
            folders=kubelet_files.pod_folders(settings.kubelet_dir),
            log_names=kubelet_files.names_from_logs(settings.pod_logs_dir),
            api_pods=api_pods,
        )

    def _to_be_listed(self, advertised: Advertised) -> set[str]:
        """The devices of the planner's resources that the plugin sends as healthy."""
        heard = {name for name, count in advertised.resources.items() if count.registered}
        own = self._applied.beside_planned()
        return {id for id in own.keys() - advertised.withdrawn.keys() if own[id].resource in heard}

    def _wait_on(self) -> None:
        """While the kubelet is slow to answer, show that this service is not stuck."""
        if time.monotonic() - self._read_at >= SLOW_SECONDS:
            self._service.warning("kubelet slow", SLOW)
        self._service.show_life(*self._api_contents())

    def _report(
        self,
        old: Mapping[str, Allocation],
        new: Mapping[str, Allocation],
        health: Mapping[str, Health],
    ) -> None:
        """Record an event for each container that was given devices or has released them."""
        for kind, verb, left, right in (
            ("Released", "released", old, new),
            ("Allocated", "was given", new, old),
        ):
            changes = defaultdict(list)
            for key, entry in left.items():
                if key not in right or _is_another_pod(entry, right[key]):
                    changes[entry.pod_name, entry.container, entry.resource].append(entry)
            for ((namespace, pod), container, resource), entries in changes.items():
                names = ", ".join(sorted(self._label(entry.device) for entry in entries))
                known = self._devices.get(entries[0].device)
                kind_of_device = known.kind if known else "GPU"
                if known and kind == "Allocated":  # as `nvidia-smi -L` names them in the pod
                    ids = sorted((entry.device for entry in entries), key=self._label)
                    names += f" ({self._models(ids)}: {', '.join(ids)})"
                if claims := sorted({claim for entry in entries for claim in entry.claims}):
                    names += f", by its claim {', '.join(claims)}"
                if fraction := entries[0].fraction:
                    names += f", {by_kai(fraction)}"
                holder = f"{namespace}/{pod}" + (container and f" ({container})")
                self._service.event(
                    kind,
                    f"{holder} {verb} {kind_of_device} {names}",
                    device=entries[0].device if len(entries) == 1 else None,
                    namespace=namespace,
                    pod=pod,
                    pod_uid=entries[0].pod_uid,
                    resource=resource,
                )
                if kind == "Allocated":
                    self._warn_of_degraded(holder, entries, health)

    def _warn_of_degraded(
        self, holder: str, entries: list[Allocation], health: Mapping[str, Health]
    ) -> None:
        for entry in entries:
            device, known = self._devices.get(entry.device), health.get(entry.device)
            if device and known and known.is_impaired:
                why = "; ".join(filter(None, (known.reason, known.network_reason)))
                self._service.event(
                    "PodOnDegradedDevice",
                    f"{holder} has {device.title}, which is degraded and may slow it down: {why}",
                    "warning",
                    device=device.id,
                    namespace=entry.namespace,
                    pod=entry.pod,
                    pod_uid=entry.pod_uid,
                    resource=entry.resource,
                )

    def _models(self, ids: list[str]) -> str:
        known = (self._devices[id] for id in ids if id in self._devices)
        return ", ".join(sorted({f"{d.model} {d.profile or ''}".strip() for d in known}))

    def _label(self, device: str) -> str:
        return self._devices[device].label if device in self._devices else device


def _of_plugin(allocations: Mapping[str, Allocation]) -> dict[str, Allocation]:
    return {key: e for key, e in allocations.items() if not (e.claim or e.fraction)}


def _pods_of(allocations: Mapping[str, Allocation]) -> frozenset[PodName]:
    return frozenset(entry.pod_name for entry in allocations.values())


def _labels_of(allocations: Mapping[str, Allocation], pods: Mapping[str, ApiPod]) -> dict[str, str]:
    uids = {entry.pod_uid or "" for entry in allocations.values()}
    return {uid: pods[uid].usage_labels for uid in uids if uid in pods}


def _is_another_pod(a: Allocation, b: Allocation) -> bool:
    return bool(a.pod_uid and b.pod_uid and a.pod_uid != b.pod_uid)
