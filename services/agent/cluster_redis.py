"""Run the cluster Redis, with one user for each role."""

import os
import tempfile
from pathlib import Path
from typing import NoReturn

from common.config.passwords import read_password
from common.store.access import RULES, acl_file
from services.agent.node_redis import require_program


def become_cluster_redis(passwords_dir: Path, host: str, port: int, extra: list[str]) -> NoReturn:
    """It keeps nothing on disk: the nodes refill the mirror within seconds."""
    rules = acl_file({user: read_password(passwords_dir / user) for user in RULES})
    program = require_program()
    with tempfile.TemporaryFile() as file:  # nameless, so that nothing is left behind
        file.write(rules.encode())
        file.flush()
        os.set_inheritable(file.fileno(), True)
        options = ["--aclfile", f"/proc/self/fd/{file.fileno()}", "--save", ""]
        options += ["--bind", host, "--port", str(port), "--protected-mode", "no"]
        os.execv(program, [str(program), *options, *extra])
