"""NVIDIA's Multi-Process Service, through its control program."""

import os
import re
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from common.hardware.backend import DriverError
from common.hardware.nvidia.files import DriverTree
from common.hardware.programs import run_program
from common.model.device import FileMount
from common.model.mps import MpsShare
from common.model.units import short_key

CONTROL, SERVER = "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"
ANSWER_SECONDS = 5.0
MAX_LOG_BYTES = 1024 * 1024
_PIPES_IN_CONTAINER = "/run/microgpu/mps"
_CONTAINER_LABEL = b"system_u:object_r:container_file_t:s0"  # or no client may reach the pipes


class NvidiaMps:
    """Starts and commands MPS control daemons. A daemon's name is its CUDA_VISIBLE_DEVICES."""

    def __init__(self, tree: DriverTree, folder: Path, shm_dir: Path) -> None:
        self._tree = tree
        self._folder = folder
        self._shm_dir = shm_dir

    def start(self, device: str) -> subprocess.Popen[bytes]:
        # Without -M, a client waits until those of another user ID have ended. Old drivers lack it.
        for options in (["-f", "-M"], ["-f"]):
            daemon, deadline = self._launch(device, options), time.monotonic() + ANSWER_SECONDS
            while daemon.poll() is None:
                if self._answers(device):
                    return daemon
                if time.monotonic() > deadline:
                    daemon.kill()  # it has never had a client
                    raise DriverError("the MPS daemon does not answer", f"see {self._logs(device)}")
                time.sleep(0.02)
        last_words = (self._logs(device) / "daemon.log").read_text(errors="replace").strip()[-200:]
        raise DriverError(
            f"the MPS daemon ended at once ({last_words})", f"see {self._logs(device)}"
        )

    def started(self) -> list[str]:
        links = (folder / "name" for folder in self._folder.glob("*"))
        return [str(link.readlink()) for link in links if link.is_symlink()]

    def probe(self, device: str) -> None:
        answer = self._ask(device, "get_default_active_thread_percentage")
        if not re.match(r"[0-9]", answer):
            raise DriverError(f"{CONTROL} answered {answer!r}", f"see {self._logs(device)}")

    def limit(self, device: str, *shares: MpsShare) -> None:
        for place, share in enumerate(shares):
            if share.memory_mib:
                self._ask(
                    device, f"set_default_device_pinned_mem_limit {place} {share.memory_mib}M"
                )
        threads = min(share.thread_percent for share in shares)
        self._ask(device, f"set_default_active_thread_percentage {threads}")

    def quit(self, device: str) -> None:
        self._ask(device, "quit")

    def forget(self, device: str) -> None:
        shutil.rmtree(self._pipes(device).parent)

    def trim_logs(self, device: str) -> None:
        for log in self._logs(device).glob("*.log"):
            if log.stat().st_size > MAX_LOG_BYTES:
                os.truncate(log, 0)

    def client(self, device: str, share: MpsShare | None) -> tuple[dict[str, str], list[FileMount]]:
        environment = {"CUDA_MPS_PIPE_DIRECTORY": _PIPES_IN_CONTAINER}
        if share:
            environment["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(share.thread_percent)
        if share and share.memory_mib:  # it sees one device
            environment["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={share.memory_mib}M"
        return environment, [
            FileMount(str(self._pipes(device)), _PIPES_IN_CONTAINER),
            FileMount(str(self._shm_dir), "/dev/shm"),
        ]

    def _control(self) -> Path:
        return self._tree.host.seen(self._tree.require_program(CONTROL))

    def _pipes(self, device: str) -> Path:
        """It outlives a daemon: running containers have this very folder mounted."""
        return self._folder / short_key(device) / "pipe"

    def _logs(self, device: str) -> Path:
        return self._folder / short_key(device) / "log"

    def _launch(self, device: str, options: list[str]) -> subprocess.Popen[bytes]:
        command = [str(self._control()), *options]
        environment = _daemon_environment(self._tree, self._folder / "driver")
        environment |= self._address(device) | {"CUDA_VISIBLE_DEVICES": device}
        try:
            self._logs(device).mkdir(parents=True, exist_ok=True)
            self._pipes(device).mkdir(exist_ok=True)
            self._pipes(device).chmod(0o755)
            with suppress(FileExistsError):  # a link, since no crash leaves one half written
                self._pipes(device).with_name("name").symlink_to(device)
            if self._tree.host.read("sys/fs/selinux/enforce") == "1":
                os.setxattr(self._pipes(device), "security.selinux", _CONTAINER_LABEL)
            with (self._logs(device) / "daemon.log").open("ab") as log:
                # In a session of its own, so that it can outlive us.
                return subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            cause = f"cannot start the MPS daemon: {error.filename}: {error.strerror}"
            raise DriverError(cause, "check that path") from error

    def _address(self, device: str) -> dict[str, str]:
        return {
            "CUDA_MPS_PIPE_DIRECTORY": str(self._pipes(device)),
            "CUDA_MPS_LOG_DIRECTORY": str(self._logs(device)),
        }

    def _answers(self, device: str) -> bool:
        try:
            self.probe(device)
        except DriverError:
            return False
        return True

    def _ask(self, device: str, command: str) -> str:
        environment = self._address(device) | {"LD_LIBRARY_PATH": str(self._folder / "driver")}
        return run_program(CONTROL, [self._control()], ANSWER_SECONDS, environment, f"{command}\n")


def _daemon_environment(tree: DriverTree, folder: Path) -> dict[str, str]:
    """Link the driver's libraries and the MPS server into a folder, and search there.

    The host's own folders would bring its C library too, which our loader cannot use.
    """
    links = {SERVER: tree.host.seen(tree.require_program(SERVER))}
    for file, aliases in tree.libraries().items():
        links |= dict.fromkeys((file.name, *aliases), tree.host.seen(file))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for old in list(folder.iterdir()):
            if old.readlink() != links.get(old.name):
                old.unlink()
        for name, target in links.items():
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(target)
    except OSError as error:
        raise DriverError(f"cannot fill {folder}: {error.strerror}", "check the disk") from error
    return {"LD_LIBRARY_PATH": str(folder), "PATH": f"{folder}:{os.defpath}"}
