"""Where the driver's files and device nodes are, on the host or in a driver container's root."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from common.hardware.backend import DriverError
from common.hardware.host import Host
from common.model.device import DeviceNode

LIBRARY = "libnvidia-ml.so.1"
MULTIARCH_FOLDER = f"usr/lib/{os.uname().machine}-linux-gnu"
_ROOTS = (".", "run/nvidia/driver")
_LIBRARY_FOLDERS = (
    MULTIARCH_FOLDER,
    f"{MULTIARCH_FOLDER}/nvidia/current",
    "usr/lib64",
    "usr/lib",
    "lib64",
    "usr/local/nvidia/lib64",
)
_PROGRAM_FOLDERS = ("usr/bin", "bin", "usr/local/nvidia/bin")
_SHARED_NODES = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")


class DriverTree:
    def __init__(self, host: Host, given_root: Path | None) -> None:
        self.host = host
        self._roots = [given_root] if given_root else [host.root / name for name in _ROOTS]

    def _libraries(self) -> Iterator[tuple[Path, Path]]:
        for root in self._roots:
            for folder in _LIBRARY_FOLDERS:
                file = self.host.resolve(root / folder / LIBRARY, root)
                if self.host.seen(file).is_file():
                    yield root, file

    def root(self) -> Path:
        return next((root for root, _ in self._libraries()), self._roots[0])

    def library(self) -> Path:
        for _, file in self._libraries():
            return file
        raise DriverError(
            f"no NVIDIA driver: {LIBRARY} is not under {' or '.join(map(str, self._roots))}",
            "install the driver, or name its root with --driver-root",
        )

    def libraries_of(self, version: str) -> dict[Path, list[str]]:
        """Each library of this version, with the names that link to it, such as libcuda.so.1."""
        host, root, folder = self.host, self.root(), self.library().parent
        entries = [folder / entry.name for entry in sorted(host.seen(folder).glob("*.so*"))]
        links = [entry for entry in entries if host.seen(entry).is_symlink()]
        libraries: dict[Path, list[str]] = {
            entry: []
            for entry in entries
            if entry not in links
            and (
                entry.name.endswith(f".so.{version}") or entry.name.startswith("libnvidia-nvvm70.")
            )
        }
        for link in links:
            if (target := host.resolve(link, root)) in libraries:
                libraries[target].append(link.name)
        return libraries

    def program(self, name: str) -> Path | None:
        root = self.root()
        places = (self.host.resolve(root / folder / name, root) for folder in _PROGRAM_FOLDERS)
        return next((place for place in places if self.host.seen(place).is_file()), None)

    def load(self) -> str:
        # sysfs gives the folder a new inode number each time the module is loaded.
        try:
            inode = self.host.seen(self.host.root / "sys/module/nvidia").stat().st_ino
        except FileNotFoundError:
            return "none"
        return f"{self.host.read('sys/module/nvidia/version')}/{inode}"

    def is_present(self) -> bool:
        return self.load() != "none" or any(self._libraries())

    def node(self, name: str) -> DeviceNode:
        # A driver container makes its nodes in its own /dev.
        root = self.root()
        if not self.host.seen(root / "dev/nvidiactl").exists():
            root = self.host.root
        return DeviceNode(f"/dev/{name}", str(root / "dev" / name))

    def shared_nodes(self) -> tuple[DeviceNode, ...]:
        folder = Path(self.node(_SHARED_NODES[0]).host_path).parent
        present = (name for name in _SHARED_NODES if self.host.seen(folder / name).exists())
        return tuple(DeviceNode(f"/dev/{name}", str(folder / name)) for name in present)

    def capability_nodes(self, minor: int, gi: int, ci: int) -> tuple[DeviceNode, ...]:
        """The two nodes that open a MIG instance. The driver makes them lazily, so we may."""
        lines = (self.host.read("proc/driver/nvidia-caps/mig-minors") or "").splitlines()
        numbers = {name: number for name, _, number in (line.partition(" ") for line in lines)}
        nodes = []
        for name in (f"gpu{minor}/gi{gi}/access", f"gpu{minor}/gi{gi}/ci{ci}/access"):
            if name not in numbers:
                raise DriverError(
                    f"{name} is not in /proc/driver/nvidia-caps/mig-minors",
                    "run the agent privileged, with the host's /proc under --host-root",
                )
            nodes.append(self.node(f"nvidia-caps/nvidia-cap{numbers[name]}"))
            self._create_if_absent(nodes[-1], int(numbers[name]))
        return tuple(nodes)

    def _create_if_absent(self, node: DeviceNode, minor: int) -> None:
        path = self.host.seen(Path(node.host_path))
        if path.exists():
            return
        words = (self.host.read("proc/devices") or "").split()
        try:
            major = int(words[words.index("nvidia-caps") - 1])
            path.parent.mkdir(exist_ok=True)
            os.mknod(path, stat.S_IFCHR | 0o444, os.makedev(major, minor))
        except (OSError, ValueError) as error:
            raise DriverError(
                f"{node.host_path} is missing and cannot be made ({error})",
                "run nvidia-smi once on the host, which makes it",
            ) from error
