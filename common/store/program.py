"""Find the redis-server program, or fetch conda-forge's build into a cache folder."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from common.config.limits import require_writable_folder
from common.errors import UserError

FETCH_SECONDS = 300


def _prefix() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "microgpu" / "redis"


def find_redis_server() -> Path | None:
    if on_path := shutil.which("redis-server"):
        return Path(on_path)
    return _prefix() / "bin" / "redis-server" if (_prefix() / "complete").exists() else None


def fetch_redis_server() -> Path:
    """The program, fetched first if there is none."""
    if found := find_redis_server():
        return found
    print(f"Fetching redis-server from conda-forge into {_prefix()} ...", file=sys.stderr)
    require_writable_folder(_prefix().parent, "XDG_CACHE_HOME")
    # In a process of its own: the fetcher is large and starts threads, and our caller may fork.
    try:
        fetch = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            capture_output=True,
            text=True,
            timeout=FETCH_SECONDS,
        )
        cause = fetch.stderr.strip().rpartition("\n")[2]
    except subprocess.TimeoutExpired:
        cause = f"no result after {FETCH_SECONDS} s"
    if found := find_redis_server():
        return found
    raise UserError(f"cannot fetch redis-server ({cause}); install Redis 6.2 or later on PATH")


async def _install(prefix: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    downloads = prefix.with_name("downloads")
    records = await solve(
        ["conda-forge"],
        ["redis-server >=7"],
        gateway=Gateway(cache_dir=downloads / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    with _prefix().with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the caller's time-out bounds this wait
        if not find_redis_server():
            asyncio.run(_install(_prefix()))
            (_prefix() / "complete").touch()
    os._exit(0)  # the fetcher's threads must not meet the interpreter's shutdown
