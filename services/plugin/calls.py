"""The device plugin API for one resource, answered from memory."""

import logging
import threading
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import grpc

from common.config.settings import Settings
from common.kube.proto import deviceplugin_pb2 as pb
from common.model.allocation import Claim
from common.model.pools import device_of
from common.placement.topology import best_connected
from services.plugin.board import Board
from services.plugin.handover import Handover
from services.plugin.offer import Unit

log = logging.getLogger(__name__)

# With PreStartContainer on, no container could restart while the plugin is down.
OPTIONS = pb.DevicePluginOptions(get_preferred_allocation_available=True, pre_start_required=False)


class Calls:
    def __init__(
        self, resource: str, board: Board, settings: Settings, on_stream: Callable[[], None]
    ) -> None:
        self.open_streams: set[threading.Event] = set()
        self._resource = resource
        self._board = board
        self._handover = Handover(settings, resource)
        self._on_stream = on_stream

    def methods(self) -> dict[str, Callable[..., Any]]:
        return {
            "GetDevicePluginOptions": lambda request, context: OPTIONS,
            "ListAndWatch": self._list_and_watch,
            "GetPreferredAllocation": self._prefer,
            "Allocate": self._allocate,
            "PreStartContainer": lambda request, context: pb.PreStartContainerResponse(),
        }

    def _units(self) -> list[Unit]:
        offer = self._board.offer
        return offer.units.get(self._resource, []) if offer else []

    def _list_and_watch(self, request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        closed, sent = threading.Event(), None

        def close() -> None:
            with self._board.changed:
                closed.set()
                self._board.changed.notify_all()
            self.open_streams.discard(closed)
            self._on_stream()

        self.open_streams.add(closed)
        if not context.add_callback(close):
            close()
        self._on_stream()
        while True:
            with self._board.changed:
                while not closed.is_set() and self._units() == sent:
                    self._board.changed.wait(60)
            if closed.is_set():
                return
            sent = self._units()
            yield _device_list(sent)

    def _prefer(self, request: Any, context: grpc.ServicerContext) -> Any:
        """It never fails: an error would fail the pod, and the kubelet can choose without us."""
        response = pb.PreferredAllocationResponse()
        for wish in request.container_requests:
            try:
                chosen = self._choose(wish)
            except Exception:
                log.exception("no preference for %s; the kubelet chooses", self._resource)
                chosen = []
            response.container_responses.add(deviceIDs=chosen)
        return response

    def _choose(self, wish: Any) -> list[str]:
        offer, offered = self._board.offer, set(wish.available_deviceIDs)
        # In our order, since the kubelet's varies; and without units that it has yet to withdraw.
        available = [unit.id for unit in self._units() if unit.healthy and unit.id in offered]
        required = list(wish.must_include_deviceIDs)
        return best_connected(
            available, required, wish.allocation_size, offer.links if offer else {}
        )

    def _allocate(self, request: Any, context: grpc.ServicerContext) -> Any:
        offer, response = self._board.offer, pb.AllocateResponse()
        assert offer, "no socket is served before the first offer"
        known = offer.inputs.devices
        for container in request.container_requests:
            units = tuple(container.devices_ids)
            try:
                devices = [known[id] for id in dict.fromkeys(map(device_of, units))]
            except KeyError as error:
                message = f"{error} is not a device of this node; see `microgpu devices`"
                log.warning("Allocate failed: %s", message)
                context.abort(grpc.StatusCode.NOT_FOUND, message)
            self._handover.fill(response.container_responses.add(), devices, offer.inputs.inventory)
            self._board.claim(Claim(self._resource, units, datetime.now(UTC)))
        return response


def _device_list(units: list[Unit]) -> Any:
    response = pb.ListAndWatchResponse()
    for unit in units:
        entry = response.devices.add(ID=unit.id, health="Healthy" if unit.healthy else "Unhealthy")
        if unit.numa_node is not None:
            entry.topology.nodes.add(ID=unit.numa_node)
    return response
