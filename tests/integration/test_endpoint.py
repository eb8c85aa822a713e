import threading
from contextlib import closing

import pytest

from common.config.settings import Settings
from common.kubelet import rpc
from common.kubelet.proto import deviceplugin_pb2 as pb
from common.model.units import UnitOwners
from common.serving.offer import Offer
from services.plugin import endpoint
from services.plugin.state import PluginState
from tests.support.waiting import wait_for


def test_a_stream_that_opens_during_a_step_is_not_ended_by_a_second_register(folder, monkeypatch):
    settings, clients = Settings(kubelet_dir=folder), []
    settings.plugin_dir.mkdir()

    def register(request, context):
        clients.append(rpc.Client(settings.plugin_dir / request.endpoint, rpc.DEVICE_PLUGIN))
        return pb.Empty()

    def open_the_stream(*_):
        streams.append(clients[0].call("ListAndWatch", pb.Empty(), 60))
        wait_for("the stream", woken.copy)
        return {}

    monkeypatch.setattr(endpoint.Endpoint, "_run", lambda _: None)  # the test takes the steps
    monkeypatch.setattr(endpoint, "FIRST_PAUSE_SECONDS", 0)
    streams, woken = [], []
    socket = settings.plugin_dir / rpc.KUBELET_SOCKET
    kubelet = rpc.serve(socket, rpc.REGISTRATION, {"Register": register})
    state = PluginState(lambda: woken.append(True))
    plugin = endpoint.Endpoint("example.com/gpu", state, settings)
    state.set_offer(Offer(None, UnitOwners({})))
    try:
        plugin._step()
        monkeypatch.setattr(endpoint, "rivals_for", open_the_stream)
        plugin._step()
        assert (len(clients), plugin.registered) == (1, True)
    finally:
        plugin._stop_server()
        kubelet.stop(None).wait(10)
        for client in clients:
            client.close()


def test_a_kubelet_that_starts_during_a_step_gets_one_register(folder, monkeypatch):
    """A second one would end the connection on which that kubelet is about to ask for the list."""
    settings, names, kubelets = Settings(kubelet_dir=folder), [], []
    settings.plugin_dir.mkdir()
    socket = settings.plugin_dir / rpc.KUBELET_SOCKET
    socket.touch()  # what the old kubelet left

    def register(request, context):
        names.append(request.endpoint)
        return pb.Empty()

    def start_the_kubelet(*_):
        if not kubelets:
            socket.rename(folder / "old")  # kept, so that its inode number is not used again
            kubelets.append(rpc.serve(socket, rpc.REGISTRATION, {"Register": register}))
        return {}

    monkeypatch.setattr(endpoint.Endpoint, "_run", lambda _: None)  # the test takes the steps
    monkeypatch.setattr(endpoint, "rivals_for", start_the_kubelet)
    for name in ("REGISTER_SECONDS", "STREAM_SECONDS", "LAST_PAUSE_SECONDS"):
        monkeypatch.setattr(endpoint, name, 600)  # so that a slow host causes no second one
    plugin = endpoint.Endpoint("example.com/gpu", PluginState(lambda: None), settings)
    try:
        plugin._step()
        plugin._step()
        assert len(names) == 1
    finally:
        plugin._stop_server()
        for kubelet in kubelets:
            kubelet.stop(None).wait(10)


@pytest.mark.parametrize("leaves_its_socket", [True, False])
def test_a_new_kubelet_does_not_wait_for_a_new_server(folder, monkeypatch, leaves_its_socket):
    settings, names, servers, woken = Settings(kubelet_dir=folder), [], [], []
    settings.plugin_dir.mkdir()
    socket, serve = settings.plugin_dir / rpc.KUBELET_SOCKET, rpc.serve

    def register(request, context):
        names.append(request.endpoint)
        return pb.Empty()

    def list_and_hang_up():
        with closing(rpc.Client(settings.plugin_dir / names[-1], rpc.DEVICE_PLUGIN)) as client:
            next(client.call("ListAndWatch", pb.Empty(), 60))
        wait_for("the stream's end", lambda: woken and not plugin.registered)

    monkeypatch.setattr(endpoint.Endpoint, "_run", lambda _: None)  # the test takes the steps
    monkeypatch.setattr(rpc, "serve", lambda *given: servers.append(given) or serve(*given))
    state = PluginState(lambda: woken.append(True))
    plugin = endpoint.Endpoint("example.com/gpu", state, settings)
    state.set_offer(Offer(None, UnitOwners({})))
    kubelet = serve(socket, rpc.REGISTRATION, {"Register": register})
    try:
        plugin._step()
        list_and_hang_up()
        kubelet.stop(None).wait(10)
        if leaves_its_socket:
            socket.touch()
        plugin._step()
        for path in settings.plugin_dir.iterdir():
            if not path.is_dir():  # every kubelet spares those
                path.unlink()
        kubelet = serve(socket, rpc.REGISTRATION, {"Register": register})
        plugin._step()
        list_and_hang_up()
        assert (len(set(names)), len(servers)) == (2, 1)
    finally:
        plugin._stop_server()
        kubelet.stop(None).wait(10)


def test_a_socket_that_is_removed_during_register_is_registered_again_at_once(folder, monkeypatch):
    settings, names, again = Settings(kubelet_dir=folder), [], threading.Event()
    settings.plugin_dir.mkdir()

    def register(request, context):
        names.append(request.endpoint)
        if len(names) == 1:
            (settings.plugin_dir / request.endpoint).unlink()
            again.wait(60)
        again.set()
        return pb.Empty()

    monkeypatch.setattr(endpoint.Endpoint, "_run", lambda _: None)  # the test takes the steps
    for name in ("REGISTER_SECONDS", "STREAM_SECONDS", "LAST_PAUSE_SECONDS"):
        monkeypatch.setattr(endpoint, name, 600)
    socket = settings.plugin_dir / rpc.KUBELET_SOCKET
    kubelet = rpc.serve(socket, rpc.REGISTRATION, {"Register": register})
    plugin = endpoint.Endpoint("example.com/gpu", PluginState(lambda: None), settings)
    try:
        plugin._step()
        plugin._step()
        assert len(set(names)) == 2
    finally:
        again.set()
        plugin._stop_server()
        kubelet.stop(None).wait(10)


def test_it_says_why_it_cannot_listen(folder, monkeypatch):
    monkeypatch.setattr(endpoint.Endpoint, "_run", lambda _: None)  # the test takes the steps
    settings = Settings(kubelet_dir=folder)
    settings.plugin_dir.touch()
    plugin = endpoint.Endpoint("example.com/gpu", PluginState(lambda: None), settings)
    plugin._step()
    assert f"{settings.plugin_dir}: Not a directory" in plugin.trouble
