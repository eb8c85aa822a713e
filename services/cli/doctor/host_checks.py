"""The driver, the container runtime, and the files between them."""

import json
from collections.abc import Iterator

from common.hardware.backend import DriverError
from common.hardware.cdi import spec_path
from common.hardware.detect import examine_drivers, find_host, find_mps
from common.hardware.dev_char import lacking_links
from common.hardware.runtime_config import RuntimeConfig, read_runtime_config
from common.model.device import cdi_kind
from common.model.finding import Finding
from common.store import keys
from services.cli.doctor.patient import Patient


def runtime(patient: Patient) -> Iterator[Finding]:
    config = read_runtime_config(find_host(patient.settings))
    yield from examine_drivers(patient.settings, config)
    for trouble in config.unreadable:
        yield Finding("runtime", "problem", f"cannot read {trouble}", "mend that file")
    if not (config.files or config.unreadable):
        yield Finding("runtime", "skipped", "no config of containerd, CRI-O or Docker is in sight")
    if patient.settings.writes_cdi:
        yield _cdi(patient, config)


def _cdi(patient: Patient, config: RuntimeConfig) -> Finding:
    settings, fix = patient.settings, "set enable_cdi = true in containerd's config, and restart it"
    if config.cdi is False:
        return Finding("cdi", "problem", "containerd has CDI turned off", fix)
    for device in patient.view[keys.DEVICES].values():
        path = spec_path(settings.cdi_dir, cdi_kind(settings.cdi_prefix, device.vendor))
        try:
            named = any(e["name"] == device.id for e in json.loads(path.read_bytes())["devices"])
        except (OSError, ValueError, KeyError, TypeError):
            named = False
        if not named:
            message = f"{path} has no entry for {device.title}"
            return Finding("cdi", "problem", message, "let the agent write to --cdi-dir")
    if config.cdi is None and any("containerd" in file for file in config.files):
        return Finding("cdi", "warning", "containerd before 2.0 ignores CDI by default", fix)
    return Finding("cdi", "ok", f"every device has a spec in {settings.cdi_dir}")


def dev_char(patient: Patient) -> Iterator[Finding]:
    if (inventory := patient.view[keys.INVENTORY]) is None:
        yield Finding("dev-char", "skipped", "the prober has listed no device")
        return
    if links := lacking_links(inventory.all_nodes(), find_host(patient.settings)):
        yield Finding(
            "dev-char",
            "problem",
            f"{', '.join(map(str, links))} is missing, so a systemd reload cuts containers off",
            "run the agent as root, with the host's /dev writable",
        )
    else:
        yield Finding("dev-char", "ok", "every device node has its link")


def mps(patient: Patient) -> Iterator[Finding]:
    shared, silent = [id for id, cut in patient.status.cuts.items() if cut.mps], []
    for device in shared:
        try:
            find_mps(patient.settings).probe(device)
        except DriverError as error:
            silent.append(f"{device}: {error}")
    if silent:
        fix = "see that the DaemonSet microgpu-mps runs here, and read its log"
        yield Finding("mps", "problem", f"no MPS daemon answers for {'; '.join(silent)}", fix)
    else:
        yield Finding("mps", "ok", f"{len(shared)} daemons answer" if shared else "no pool uses it")
