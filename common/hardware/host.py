"""The host's files, as seen from a process that may be in a container."""

import os
from dataclasses import dataclass
from pathlib import Path

MAX_LINKS = 16


@dataclass(frozen=True)
class Host:
    """Paths are the host's own, since the runtime gets them. `seen` gives ours for them."""

    mount: Path = Path("/")  # where we see the host's /
    root: Path = Path("/")  # the machine's top folder; a simulated one's is in the state folder

    def seen(self, path: Path) -> Path:
        return self.mount / path.relative_to("/")

    def read(self, name: str) -> str | None:
        """A small file under the root, such as `proc/devices`; None if it is absent."""
        try:
            return self.seen(self.root / name).read_text(errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
            return None

    def device_number(self, path: Path) -> int | None:
        """None unless the path leads to a character device."""
        seen = self.seen(path)
        return seen.stat().st_rdev if seen.is_char_device() else None

    def numa_node(self, pci_address: str) -> int | None:
        node = self.read(f"sys/bus/pci/devices/{pci_address}/numa_node")
        return int(node) if node and node.isdecimal() else None  # -1 means no topology

    def boot_id(self) -> str:
        return self.read("proc/sys/kernel/random/boot_id") or "unknown"

    def resolve(self, path: Path, top: Path) -> Path:
        """Follow a file's links as a process whose / is `top` would."""
        for _ in range(MAX_LINKS):
            if not self.seen(path).is_symlink():
                break
            target = self.seen(path).readlink()
            base = top if target.is_absolute() else path.parent
            path = Path(os.path.normpath(base / str(target).lstrip("/")))
        return path
