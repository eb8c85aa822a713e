"""A gRPC server that outlasts the kubelet, so that a new kubelet need not wait for one.

A new kubelet removes sockets but spares folders. So it listens in one, behind a hard link.
"""

import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

from common.kubelet import rpc
from common.kubelet.other_plugins import OWN_PREFIX

log = logging.getLogger(__name__)

FOLDER = ".microgpu"  # without the dot, the kubelet would list it among its checkpoints


def new_socket_path(plugin_dir: Path) -> Path:
    """A name for one Register.

    A kubelet that has yet to see the end of a connection refuses that socket's name, and may then
    go on refusing it until it restarts.
    """
    return plugin_dir / f"{OWN_PREFIX}{secrets.token_hex(4)}.sock"


def remove_old_sockets(plugin_dir: Path) -> None:
    """Those of a plugin that was killed. Only the holder of the folder's lock may call it.

    Our own folder stays, since a full disk would refuse a new one.
    """
    links = plugin_dir.glob(f"{OWN_PREFIX}{'[0-9a-f]' * 8}.sock")
    for path in (*links, *plugin_dir.glob(f"{FOLDER}/*")):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("cannot remove the old socket %s: %s", path, error.strerror)


class Listener:
    def __init__(self, plugin_dir: Path, methods: rpc.Methods) -> None:
        """It raises OSError or RuntimeError if the socket cannot be made."""
        self.socket = new_socket_path(plugin_dir)
        self._bound = plugin_dir / FOLDER / secrets.token_hex(4)
        self._bound.parent.mkdir(exist_ok=True)
        self._server = rpc.serve(self._bound, rpc.DEVICE_PLUGIN, methods)

    @property
    def is_bound(self) -> bool:
        return os.access(self._bound, os.F_OK)

    @property
    def is_linked(self) -> bool:
        return os.access(self.socket, os.F_OK)

    def link_anew(self) -> None:
        self.socket.unlink(missing_ok=True)
        self.socket = new_socket_path(self.socket.parent)
        os.link(self._bound, self.socket)

    def stop(self, grace: float | None) -> None:
        self._server.stop(grace).wait(1)
        with suppress(OSError):  # then the next plugin removes it, or says why it cannot
            self.socket.unlink()
