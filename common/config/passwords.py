"""Passwords come from files, and no message ever quotes one."""

from pathlib import Path

from common.errors import UserError

MAX_BYTES = 4096


def read_password(path: Path) -> str:
    """Without the line end and byte order mark that editors and `echo` add."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        password = content.decode("utf-16" if utf16 else "utf-8-sig").strip("\r\n")
    except OSError as error:
        raise UserError(
            f"cannot read the password file {path}: {error.strerror}; create it, or its Secret"
        ) from error
    except UnicodeDecodeError:
        password = ""
    if not password or len(content) > MAX_BYTES:
        raise UserError(f"{path} holds no password; put one line of text in it")
    return password
