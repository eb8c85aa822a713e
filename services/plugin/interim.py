"""The interim plugin, which serves the snapshot while the agent imports the other services.

It then gives way to a plugin that shares their memory, and hands it the Allocate calls.
"""

import logging
import os
import select
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from common.config.settings import Settings
from common.model.allocation import AllocateCall
from common.model.record import BAD_JSON
from common.process.lifetime import die_with, exit_when_a_thread_fails, set_process_name
from common.process.locks import try_lock
from common.process.priority import take_priority
from common.serving.offer import Offer
from services.plugin.endpoint import Endpoint
from services.plugin.listener import remove_old_sockets
from services.plugin.state import PluginState

log = logging.getLogger(__name__)

SOCKET = "start.sock"
LIFE_SECONDS = 10.0  # it hears of no fault, so it must not stand in for a plugin that never comes
HANDOVER_SECONDS = 5.0
GRACE_SECONDS = 0.01  # an Allocate that is cancelled fails its pod
POLL_SECONDS = 0.02  # for a kubelet that starts meanwhile


def fork_interim(settings: Settings, offer: Offer) -> None:
    """Unless another plugin serves the kubelet. It raises OSError if it cannot."""
    path, parent = settings.state_dir / SOCKET, os.getpid()
    with ExitStack() as stack:
        # Both before the fork, so that the plugin finds them however late the child runs.
        folder = os.open(settings.plugin_dir, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, folder)
        if not try_lock(folder):
            return
        # It fails if no plugin followed the last interim one. An agent that keeps refusing its
        # settings must not offer devices for a moment at each try.
        listener = stack.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
        path.chmod(0o600)
        if os.fork():
            return
        try:
            die_with(parent)
            set_process_name("mgpu-interim")
            take_priority()
            logging.disable(logging.INFO)  # the agent may yet refuse to start, in a single line
            exit_when_a_thread_fails()
            _serve(settings, offer, folder, listener)
        except Exception:
            log.exception("the interim plugin failed")
        finally:
            os._exit(0)


def _serve(settings: Settings, offer: Offer, folder: int, listener: socket.socket) -> None:
    state, deadline = PluginState(lambda: None), time.monotonic() + LIFE_SECONDS
    state.set_offer(offer)
    remove_old_sockets(settings.plugin_dir)
    endpoints = [Endpoint(resource, state, settings) for resource in offer.resources]
    while not select.select([listener], [], [], POLL_SECONDS)[0]:
        if time.monotonic() > deadline:
            log.warning("the plugin has not started in %g s; the interim one ends", LIFE_SECONDS)
            return
        for endpoint in endpoints:
            endpoint.nudge()
    for endpoint in endpoints:
        endpoint.stop(GRACE_SECONDS)
    os.close(folder)
    with listener.accept()[0] as successor:
        successor.settimeout(HANDOVER_SECONDS)
        try:
            successor.sendall(msgspec.json.encode(state.take_calls()))
        except OSError as error:  # it has died or is frozen; the kubelet's own records cover them
            log.warning("the plugin has not taken over the Allocate calls: %s", error)


def end_interim(state_dir: Path) -> list[AllocateCall]:
    """Have any interim plugin leave the kubelet's folder, and return the calls that it answered."""
    path = state_dir / SOCKET
    if not os.access(path, os.F_OK):
        return []
    try:
        with socket.socket(socket.AF_UNIX) as interim, interim.makefile("rb") as answer:
            interim.settimeout(HANDOVER_SECONDS)
            interim.connect(str(path))
            calls = msgspec.json.decode(answer.read(), type=list[AllocateCall])
        log.info("taking over from the interim plugin, with %d Allocate calls", len(calls))
        return calls
    except ConnectionRefusedError:  # it ended with an earlier agent, or has said why
        return []
    except (OSError, *BAD_JSON) as error:  # the kubelet's own records cover them
        log.warning("the interim plugin has not handed over its Allocate calls: %s", error)
        return []
    finally:
        with suppress(OSError):  # then the next start does without an interim plugin
            path.unlink()
