"""Checks of what the system will allow, made before anything starts."""

import os
import tempfile
from pathlib import Path

from common.errors import UserError

MAX_SOCKET_PATH = 107  # sun_path, less its final NUL


def require_socket_path(path: Path, flag: str) -> None:
    length = len(os.fsencode(path))
    if length > MAX_SOCKET_PATH:
        raise UserError(
            f"the socket path {path} has {length} bytes, and Linux allows {MAX_SOCKET_PATH}; "
            f"give a shorter {flag}"
        )


def require_writable_folder(folder: Path, flag: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(
            f"cannot write to {folder}: {cause}; give {flag} a folder that this user can write to"
        ) from error
