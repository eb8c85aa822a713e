"""Own the kubelet's plugin folder: lock it, watch it, and keep an endpoint for each resource."""

import logging
import os
import threading
import time

from inotify_simple import INotify, flags

from common.process.locks import try_lock
from common.process.service import Service
from services.plugin.endpoint import Endpoint
from services.plugin.interim import end_interim
from services.plugin.listener import remove_old_sockets
from services.plugin.servicer import needs_pre_start
from services.plugin.state import PluginState

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.1
CHECK_SECONDS = 2.0
FIRST_READ_SECONDS = 0.1


class Sockets:
    """Keeps one endpoint for each resource, for as long as it has the plugin folder's lock."""

    def __init__(self, state: PluginState, service: Service) -> None:
        self.endpoints: dict[str, Endpoint] = {}  # replaced, never changed
        self.redis_was_read = threading.Event()
        self.interim_has_ended = threading.Event()
        self._state = state
        self._service = service
        self._folder = service.settings.plugin_dir
        self._owned = False
        self._guard = threading.Lock()
        threading.Thread(target=self._run, daemon=True).start()

    def serve_offer(self) -> None:
        """Serve each resource of the offer. One that has gone stays, with an empty list."""
        with self._guard:
            offer, settings = self._state.offer, self._service.settings
            if offer is None or not self._owned:
                return
            for resource in offer.resources:
                old = self.endpoints.get(resource)
                if old is None or needs_pre_start(settings, offer, resource) != old.has_pre_start:
                    if old:  # the kubelet asks for the options only when we register
                        old.stop()
                    endpoint = Endpoint(resource, self._state, settings)
                    self.endpoints = {**self.endpoints, resource: endpoint}

    def stop(self) -> None:
        with self._guard:
            self._owned = False
            stopped, self.endpoints = self.endpoints, {}
        for endpoint in stopped.values():
            endpoint.stop()

    def _run(self) -> None:
        # Redis may know of a fault that the snapshot does not, but it must not make us late.
        self.redis_was_read.wait(FIRST_READ_SECONDS)
        for call in end_interim(self._service.settings.state_dir):
            self._state.add_call(call)
        self.interim_has_ended.set()
        while True:
            self._service.problem("folder", self._own_folder())
            time.sleep(RETRY_SECONDS)

    def _own_folder(self) -> str | None:
        """Serve for as long as the folder exists, or return why that cannot begin."""
        try:
            descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            return f"cannot open {self._folder}: {error.strerror}; check --kubelet-dir"
        try:
            # Stopping one of two overlapping plugins disconnects both. The lock is on the folder
            # itself, since older kubelets delete the files in it.
            if not try_lock(descriptor):
                return f"another microgpu plugin is serving {self._folder}; waiting for it to end"
            self._service.problem("folder", None)
            remove_old_sockets(self._folder)
            self._owned = True
            self.serve_offer()  # before the watch, whose library first runs ldconfig
            self._watch(descriptor)
            return None
        finally:
            self.stop()
            os.close(descriptor)

    def _watch(self, descriptor: int) -> None:
        changes = None
        try:
            changes = INotify()
            changes.add_watch(self._folder, flags.CREATE | flags.DELETE)
        except OSError as error:
            log.warning("cannot watch %s (%s); polling it instead", self._folder, error.strerror)
        self._nudge_endpoints()  # for what changed before the watch
        while os.fstat(descriptor).st_nlink:  # 0 once the folder is removed
            if changes is None:
                time.sleep(CHECK_SECONDS)
            elif any(event.name.endswith(".sock") for event in changes.read(CHECK_SECONDS * 1000)):
                self._nudge_endpoints()
        if changes:
            changes.close()

    def _nudge_endpoints(self) -> None:
        for endpoint in self.endpoints.values():
            endpoint.nudge()
