"""It needs no cluster, but root, to close a connection without a word as a crashed host does."""

import socket

from common.config.settings import Settings
from common.kube.api import find_api_server
from common.kube.pod_cache import watch_pods
from tests.support.api_server import kubeconfig

TCP_REPAIR = 19
LIST = b'{"metadata": {"resourceVersion": "1"}, "items": []}'


def test_a_watch_that_the_server_has_forgotten_is_opened_again(tmp_path, monkeypatch):
    monkeypatch.setattr("common.kube.api.SILENCE_SECONDS", 3600)

    def answer(reply):
        connection, _ = server.accept()
        request = connection.recv(65536)
        connection.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\n" + reply)
        return connection, b"watch=true" in request

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        config = kubeconfig(tmp_path, f"http://127.0.0.1:{server.getsockname()[1]}")
        watch = watch_pods(find_api_server(Settings(kubeconfig=config)), "node1", lambda: None)
        answer(b"\r\n" + LIST)[0].close()
        forgotten, is_watch = answer(b"\r\n")
        assert is_watch
        forgotten.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)
        forgotten.close()

        again, is_watch = answer(b"\r\n")
        watch.stop()
        again.close()
        assert is_watch
