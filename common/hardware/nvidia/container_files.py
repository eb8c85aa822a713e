"""The driver's libraries, programs and hooks that a container needs under CDI."""

from collections.abc import Iterator

from common.hardware.backend import DriverError, DriverFiles
from common.hardware.nvidia.files import MULTIARCH_FOLDER, DriverTree
from common.model.device import FileMount

_PROGRAMS = (
    "nvidia-smi",
    "nvidia-debugdump",
    "nvidia-persistenced",
    "nvidia-cuda-mps-control",
    "nvidia-cuda-mps-server",
    "nvidia-imex",
    "nvidia-imex-ctl",
)
_SOCKETS = ("run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket")
_TOOLKIT_FOLDERS = ("usr/bin", "usr/local/bin", "usr/local/nvidia/toolkit")
# Debian's loader searches the first without a cache, and Red Hat's the second.
_LOADER_FOLDERS = (f"/{MULTIARCH_FOLDER}", "/usr/lib64")


def driver_files(tree: DriverTree, version: str) -> DriverFiles:
    libraries = tree.libraries_of(version)
    if not libraries:
        raise DriverError(f"no library of driver {version} is left", "reload the driver")
    toolkit = _toolkit(tree)
    mounts = list(_other_files(tree, version))
    hooks = []
    if toolkit:
        folder = _LOADER_FOLDERS[0]
        mounts += [FileMount(str(file), f"{folder}/{file.name}") for file in libraries]
        links = [
            word
            for file, aliases in libraries.items()
            for alias in aliases
            for word in ("--link", f"{file.name}::{folder}/{alias}")
        ]
        hooks += [(*toolkit, "create-symlinks", *links)]
        hooks += [(*toolkit, "update-ldcache", "--folder", folder)]
    else:
        mounts += [
            FileMount(str(file), f"{folder}/{name}")
            for file, aliases in libraries.items()
            for name in (file.name, *aliases)
            for folder in _LOADER_FOLDERS
        ]
    # `void` stops an image's own NVIDIA_VISIBLE_DEVICES=all from exposing every GPU.
    return DriverFiles(("NVIDIA_VISIBLE_DEVICES=void",), tuple(mounts), tuple(hooks))


def _other_files(tree: DriverTree, version: str) -> Iterator[FileMount]:
    host, root = tree.host, tree.root()
    for program in _PROGRAMS:
        if found := tree.program(program):
            yield FileMount(str(found), f"/usr/bin/{program}")
    firmware = f"lib/firmware/nvidia/{version}"
    files = sorted(host.seen(root / firmware).glob("gsp*.bin"))
    for name in (*(f"{firmware}/{file.name}" for file in files), *_SOCKETS):
        if host.seen(root / name).exists():
            yield FileMount(str(root / name), f"/{name}")


def _toolkit(tree: DriverTree) -> tuple[str, ...] | None:
    for folder in _TOOLKIT_FOLDERS:
        for program, *words in (("nvidia-cdi-hook",), ("nvidia-ctk", "hook")):
            path = tree.host.root / folder / program
            if tree.host.seen(path).is_file():
                return (str(path), *words)
    return None
