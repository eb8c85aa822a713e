"""The device plugin API for one resource, answered from memory."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import grpc

from common.config.settings import Settings
from common.hardware.backend import DriverError
from common.hardware.locate import find_mps
from common.kubelet.proto import deviceplugin_pb2 as pb
from common.model.allocation import AllocateCall
from common.serving.admission import portions_of, why_never, why_not_yet
from common.serving.container_edits import ContainerEditor, ContainerEdits, no_devices
from common.serving.offer import DeviceUnits, Offer
from common.volcano.allocator import VolcanoAllocator, volcano_chooses
from services.plugin.preference import prefer
from services.plugin.state import PluginState

log = logging.getLogger(__name__)


def needs_pre_start(settings: Settings, offer: Offer, resource: str) -> bool:
    """Whether a container may have to be refused, which only PreStartContainer can do gently."""
    may_refuse = any(entry.sharing.may_refuse for entry in offer.of(resource).values())
    return may_refuse or volcano_chooses(settings, offer, resource)


class DevicePluginServicer:
    """Turns the kubelet's gRPC calls into questions to `common.serving`, and its answers back."""

    def __init__(
        self,
        resource: str,
        state: PluginState,
        settings: Settings,
        on_stream: Callable[[threading.Event | None], None],
    ) -> None:
        self.open_streams: set[threading.Event] = set()
        offer = state.offer
        # With PreStartContainer on, no container can restart while the plugin is down.
        self.options = pb.DevicePluginOptions(
            get_preferred_allocation_available=True,
            pre_start_required=bool(offer and needs_pre_start(settings, offer, resource)),
        )
        self._resource = resource
        self._state = state
        self._mps = find_mps(settings)
        self._editor = ContainerEditor(settings, self._mps)
        digest = hashlib.sha256(resource.encode()).hexdigest()[:8]  # a key has a tight limit
        self._cdi_key = f"cdi.k8s.io/microgpu-{digest}"
        self._on_stream = on_stream
        self._volcano: VolcanoAllocator | None = None
        if offer and volcano_chooses(settings, offer, resource):
            self._volcano = VolcanoAllocator(resource, lambda: state.served, settings)

    def methods(self) -> dict[str, Callable[..., Any]]:
        """The handlers, by the names of their gRPC methods."""
        timed = {
            "GetPreferredAllocation": self._prefer,
            "Allocate": self._allocate,
            "PreStartContainer": self._pre_start,
        }
        return {
            "GetDevicePluginOptions": lambda request, context: self.options,
            "ListAndWatch": self._list_and_watch,
            **{name: self._state.timer.timed(name, call) for name, call in timed.items()},
        }

    def _entries(self) -> list[DeviceUnits]:
        """What to list: all but devices that await a registration with PreStartContainer on."""
        entries = self._state.served.of(self._resource).values()
        return [e for e in entries if self.options.pre_start_required or not e.sharing.may_refuse]

    def _list_and_watch(self, request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        closed, sent = threading.Event(), None

        def close() -> None:
            with self._state.changed:
                closed.set()
                self._state.changed.notify_all()
            self._on_stream(closed)

        self.open_streams.add(closed)
        if not context.add_callback(close):
            close()
        while True:
            with self._state.changed:
                while not closed.is_set() and self._entries() == sent:
                    self._state.changed.wait(60)
            if closed.is_set():
                return
            is_first, sent = sent is None, self._entries()
            yield _device_list(sent)
            if is_first:  # only now, since the services that it wakes would delay that list
                self._on_stream(None)

    def _prefer(self, request: Any, context: grpc.ServicerContext) -> Any:
        """It never fails: an error would fail the pod, and the kubelet can choose without us."""
        response = pb.PreferredAllocationResponse()
        for container in request.container_requests:
            try:
                available = container.available_deviceIDs[:]
                asked = available, container.must_include_deviceIDs[:], container.allocation_size
                assigned = self._volcano and self._volcano.prefer(*asked)
                chosen = assigned or prefer(self._state.served, self._resource, *asked)
            except Exception:
                log.exception("no preference for %s; the kubelet chooses", self._resource)
                chosen = []
            response.container_responses.add(deviceIDs=chosen)
        return response

    def _allocate(self, request: Any, context: grpc.ServicerContext) -> Any:
        offer, response = self._state.served, pb.AllocateResponse()
        known, inventory = offer.inputs.devices, offer.inputs.inventory
        for container in request.container_requests:
            groups = offer.device_of.group(container.devices_ids)
            try:
                devices = [known[id] for id in groups]
            except KeyError as error:
                message = f"{error} is not a device of this node; see `microgpu devices`"
                log.warning("Allocate failed: %s", message)
                context.abort(grpc.StatusCode.NOT_FOUND, message)
            if reason := self._editor.why_impossible(devices, inventory):
                log.warning("Allocate failed: %s", reason)
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"microgpu: {reason}")
            portions = portions_of(offer, self._resource, groups)
            if self._volcano:
                devices = self._volcano.devices_for(groups)
            if why_never(self._resource, portions) or (groups and not devices):
                edits = no_devices(inventory)
            else:
                edits = self._editor.edits_for(devices, portions, inventory)
            _fill(response.container_responses.add(), edits, self._cdi_key)
            firsts = tuple(map(min, groups.values()))
            call = AllocateCall(self._resource, firsts, datetime.now(UTC), time.monotonic())
            self._state.add_call(call)
        return response

    def _pre_start(self, request: Any, context: grpc.ServicerContext) -> Any:
        offer = self._state.served
        portions = portions_of(offer, self._resource, offer.device_of.group(request.devices_ids))
        reason = why_never(self._resource, portions)
        for portion in (portion for portion in portions if portion.offered.sharing.mps):
            reason = reason or why_not_yet(offer, portion) or self._why_no_mps(portion.offered)
        if self._volcano:
            reason = reason or self._volcano.refusal(request.devices_ids[:])
        if reason:
            log.warning("a container may not start: %s", reason)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"microgpu: {reason}")
        return pb.PreStartContainerResponse()

    def _why_no_mps(self, entry: DeviceUnits) -> str | None:
        try:
            self._mps.probe(entry.device.id)
        except DriverError as error:
            return (
                f"the MPS daemon of {entry.device.title} does not answer ({error}), so the "
                "container would have no limits; it starts once the mps service is back"
            )
        return None


def _fill(answer: Any, edits: ContainerEdits, cdi_key: str) -> None:
    """Put a container's edits into its part of Allocate's response."""
    for name, value in edits.environment.items():
        answer.envs[name] = value
    for host_path, path, read_only in edits.mounts:
        answer.mounts.add(host_path=host_path, container_path=path, read_only=read_only)
    add_node = answer.devices.add
    for path, host_path in edits.nodes.items():
        add_node(container_path=path, host_path=host_path, permissions="rw")
    for name in edits.cdi_devices:
        answer.cdi_devices.add(name=name)
    if edits.cdi_annotated:
        answer.annotations[cdi_key] = ",".join(edits.cdi_annotated)


def _device_list(entries: list[DeviceUnits]) -> Any:
    response = pb.ListAndWatchResponse()
    for entry in entries:
        for unit, healthy in entry.units():
            listed = response.devices.add(ID=unit, health="Healthy" if healthy else "Unhealthy")
            if entry.device.numa_node is not None:
                listed.topology.nodes.add(ID=entry.device.numa_node)
    return response
