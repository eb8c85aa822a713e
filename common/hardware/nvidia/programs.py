"""Run the driver's own programs, from a container that has none of its files."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from common.hardware.backend import DriverError
from common.hardware.nvidia.files import DriverTree


def find_program(tree: DriverTree, name: str) -> Path:
    if found := tree.program(name):
        return tree.host.seen(found)
    raise DriverError(f"{name} is not under {tree.root()}", "install the driver's utilities")


def environment_for(tree: DriverTree, folder: Path, helpers: Sequence[str] = ()) -> dict[str, str]:
    """Link the driver's libraries and these programs into a folder, and search there.

    The host's own folders would bring its C library too, which our loader cannot use.
    """
    version = tree.library().name.partition(".so.")[2]
    links = {name: find_program(tree, name) for name in helpers}
    for file, aliases in tree.libraries_of(version).items():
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


def run_program(
    command: Sequence[str | Path], environment: Mapping[str, str], seconds: float, stdin: str = ""
) -> str:
    name, fix = Path(command[0]).name, "look for NVRM in the kernel log"
    try:
        done = subprocess.run(
            command, input=stdin.encode(), env=environment, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired as error:
        raise DriverError(f"{name} did not end in {seconds:g} s", fix, "hung") from error
    except OSError as error:
        raise DriverError(f"cannot run {name}: {error.strerror}", "reinstall the driver") from error
    said = " ".join((done.stdout + done.stderr).decode(errors="replace").split())[:300]
    if done.returncode:
        raise DriverError(f"{name} failed: {said or f'status {done.returncode}'}", fix)
    return said
