"""One resource's socket, kept serving and registered by a thread of its own."""

import logging
import threading
import time

import grpc

from common.config.settings import Settings
from common.kubelet import rpc
from common.kubelet.other_plugins import rivals_for
from common.kubelet.proto import deviceplugin_pb2 as pb
from services.plugin.listener import Listener
from services.plugin.servicer import DevicePluginServicer
from services.plugin.state import PluginState

log = logging.getLogger(__name__)

REGISTER_SECONDS = 5.0
STREAM_SECONDS = 3.0  # from Register to the kubelet's ListAndWatch
FIRST_PAUSE_SECONDS = 0.001  # a new kubelet.sock exists a moment before it listens
LAST_PAUSE_SECONDS = 2.0
POLL_SECONDS = 0.2  # while unregistered, in case the folder cannot be watched
RIVAL_SECONDS, RIVAL_RETURN_SECONDS = 1.0, 35.0  # NVIDIA's plugin tries again after 30 s


class Endpoint:
    """Listens for one resource, and registers it again whenever the kubelet's stream closes."""

    def __init__(self, resource: str, state: PluginState, settings: Settings) -> None:
        self.trouble: str | None = None
        self._resource = resource
        self._state = state
        self._folder = settings.plugin_dir
        self._awaits_stream = False  # a kubelet may have heard our Register, and connected
        self._kubelet_socket = settings.plugin_dir / rpc.KUBELET_SOCKET
        self._servicer = DevicePluginServicer(resource, state, settings, self._on_stream)
        self._listener: Listener | None = None
        self._kubelet: str | None = None
        self._rival_seen: tuple[str, float] | None = None
        self._pause = FIRST_PAUSE_SECONDS
        self._tried_at = self._not_before = 0.0
        self._due = threading.Event()
        self._stopping = False
        self._grace: float | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def registered(self) -> bool:
        return bool(self._servicer.open_streams)

    @property
    def has_pre_start(self) -> bool:
        return self._servicer.options.pre_start_required

    def nudge(self) -> None:
        """Have the thread check the sockets now."""
        self._due.set()

    def stop(self, grace: float | None = None) -> None:
        """Calls that are under way get `grace` seconds, all of which the kubelet's stream uses."""
        self._grace, self._stopping = grace, True
        self.nudge()
        self._thread.join(REGISTER_SECONDS + 1)  # its end would disconnect a successor

    def _on_stream(self, closed: threading.Event | None) -> None:
        """A stream has had its first list, or has closed."""
        self._awaits_stream = False
        self._not_before = self._tried_at + self._pause
        if closed:  # only now, or the lines above could undo the wait of the next Register
            self._servicer.open_streams.discard(closed)
        self.nudge()
        self._state.notify()

    def _run(self) -> None:
        while not self._stopping:
            self._due.wait(self._step())
            self._due.clear()
        self._stop_server()

    def _step(self) -> float:
        """Do what is due, and return the seconds until the next step."""
        now, kubelet = time.monotonic(), rpc.socket_identity(self._kubelet_socket)
        if (old := self._listener) and not (old.is_linked if self.registered else old.is_bound):
            self._stop_server()
        if self.registered:
            return LAST_PAUSE_SECONDS
        if kubelet != self._kubelet or now - self._tried_at > 5 * LAST_PAUSE_SECONDS:
            self._kubelet, self._pause, self._not_before = kubelet, FIRST_PAUSE_SECONDS, 0.0
        try:
            listener = self._listener or self._serve()
            if kubelet is None:
                self.trouble = f"there is no {self._kubelet_socket}; is the kubelet running?"
                if self._awaits_stream:  # now, so that the next kubelet does not wait for it
                    self._serve()
            elif self._yields_to_rival(kubelet, now):
                return RIVAL_SECONDS
            elif now >= self._not_before and not self.registered:  # its stream may just have opened
                listener = self._serve() if self._awaits_stream else listener
                listener.link_anew()
                self._register(listener)
                return 0
        except (OSError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "the socket was refused"
            self.trouble = f"cannot listen in {self._folder}: {cause}; check it and its disk"
            self._stop_server()
            return LAST_PAUSE_SECONDS
        return min(POLL_SECONDS, max(self._not_before - now, 0.001) if kubelet else POLL_SECONDS)

    def _yields_to_rival(self, kubelet: str, now: float) -> bool:
        """Two plugins for one resource would take it from each other by turns."""
        if rival := rivals_for(self._folder, [self._resource]).get(self._resource):
            self._rival_seen = kubelet, now
            self.trouble = (
                f"another plugin serves {self._resource} on {rival}, so we do not register it; "
                "take that plugin off this node"
            )
            return True
        # A new kubelet removes every socket, and the rival may be about to make its own again.
        seen_with, seen_at = self._rival_seen or (kubelet, 0)
        return seen_with != kubelet and now - seen_at < RIVAL_RETURN_SECONDS

    def _serve(self) -> Listener:
        self._stop_server()  # first: an older kubelet ends all our connections when one ends
        self._listener = Listener(self._folder, self._servicer.methods())
        return self._listener

    def _stop_server(self) -> None:
        if self._listener:
            self._listener.stop(self._grace)
        self._listener, self._awaits_stream = None, False
        self._servicer.open_streams.clear()

    def _register(self, listener: Listener) -> None:
        self._tried_at, self._awaits_stream = time.monotonic(), True
        pause, self._pause = self._pause, min(self._pause * 2, LAST_PAUSE_SECONDS)
        awaited = self._not_before = self._tried_at + STREAM_SECONDS
        request = pb.RegisterRequest(
            version=rpc.API_VERSION,
            endpoint=listener.socket.name,
            resource_name=self._resource,
            options=self._servicer.options,
        )
        client = rpc.Client(self._kubelet_socket, rpc.REGISTRATION)
        try:
            call = client.begin("Register", request, REGISTER_SECONDS)
            call.add_done_callback(lambda _: self.nudge())
            while not call.done():
                # The kubelet would dial a socket that has gone until the call timed out.
                if self._stopping or not listener.is_linked:
                    self._not_before = 0.0
                    return
                self._due.wait(POLL_SECONDS)
                self._due.clear()
            call.result()
        except grpc.RpcError as error:
            self.trouble = f"cannot register at {self._kubelet_socket}: {rpc.describe(error)}"
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                # No kubelet heard it. A new server, or a long pause, would make us late for one.
                self._awaits_stream, self._pause = False, min(pause * 1.25, LAST_PAUSE_SECONDS)
            self._not_before = self._tried_at + self._pause
        else:
            # It may have started since we looked, and must not pass for yet another new one.
            self._kubelet = rpc.socket_identity(self._kubelet_socket)
            if self._not_before == awaited:  # no stream yet, and a slow kubelet has used its time
                self._not_before = time.monotonic() + STREAM_SECONDS
            self.trouble = None
            log.info("registered %s with the kubelet, on %s", self._resource, listener.socket.name)
        finally:
            client.close()
