"""What the container runtime's own config files say. They are only read."""

import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from common.hardware.host import Host

_FILES = (
    "etc/containerd/config.toml",
    "etc/containerd/conf.d/*.toml",
    "var/lib/rancher/*/agent/etc/containerd/config.toml",
    "var/snap/microk8s/current/args/containerd.toml",
    "etc/k0s/containerd.d/*.toml",
    "etc/crio/crio.conf",
    "etc/crio/crio.conf.d/*",
    "etc/docker/daemon.json",
)
_DEFAULT_KEYS = ("default_runtime_name", "default_runtime", "default-runtime")


@dataclass
class RuntimeConfig:
    files: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    runtimes: dict[str, str] = field(default_factory=dict)  # each with its settings, as text
    default: str | None = None
    cdi: bool | None = None  # None: the runtime's own default, which is off in containerd 1

    def named_for(self, word: str) -> list[str]:
        return [name for name, text in self.runtimes.items() if word in f"{name} {text}".lower()]


def read_runtime_config(host: Host) -> RuntimeConfig:
    config, top = RuntimeConfig(), host.seen(host.root)
    for name in (str(p.relative_to(top)) for pattern in _FILES for p in sorted(top.glob(pattern))):
        try:
            content = read_settings(host, name)
        except (OSError, ValueError) as error:
            config.unreadable.append(f"/{name}: {error}")
            continue
        config.files.append(f"/{name}")
        for key, value in _entries(content):
            if key == "runtimes" and isinstance(value, dict):
                config.runtimes |= {runtime: str(own) for runtime, own in value.items()}
            elif key in _DEFAULT_KEYS:
                config.default = str(value)
            elif key == "enable_cdi":
                config.cdi = bool(value)
    return config


def read_settings(host: Host, name: str) -> Any:
    """A TOML or JSON file of the host's; empty if it is absent."""
    text = (host.read(name) or "").removeprefix("\ufeff")
    return json.loads(text or "{}") if name.endswith(".json") else tomllib.loads(text)


def _entries(content: Any) -> Iterator[tuple[str, Any]]:
    for key, value in content.items() if isinstance(content, dict) else ():
        yield key, value
        yield from _entries(value)
