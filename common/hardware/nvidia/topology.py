"""Score the connection between each pair of GPUs."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pynvml

from common.hardware.nvidia.calls import optional
from common.hardware.nvidia.discovery import pci_address
from common.model.device import Device

NVLINK_SCORE = 100
_SWITCH = "switch"
_PCIE_SCORES = {
    pynvml.NVML_TOPOLOGY_INTERNAL: 60,
    pynvml.NVML_TOPOLOGY_SINGLE: 50,
    pynvml.NVML_TOPOLOGY_MULTIPLE: 40,
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: 30,
    pynvml.NVML_TOPOLOGY_NODE: 20,
    pynvml.NVML_TOPOLOGY_SYSTEM: 10,
}


def score_links(handles: Mapping[Device, Any]) -> dict[str, dict[str, int]]:
    ends = {gpu: _far_ends(handle) for gpu, handle in handles.items()}
    scores: dict[str, dict[str, int]] = {gpu.id: {} for gpu in handles}
    for a, b in itertools.combinations(handles, 2):
        # Through NVSwitch a pair has as many links as its less connected GPU.
        nvlinks = ends[a][b.pci_address] + min(ends[a][_SWITCH], ends[b][_SWITCH])
        level = optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[a], handles[b])
        score = nvlinks * NVLINK_SCORE + _PCIE_SCORES.get(level, 0)
        scores[a.id][b.id] = scores[b.id][a.id] = score
    return scores


def _far_ends(handle: Any) -> Counter[str | None]:
    """How many active NVLinks lead to each PCI address, and how many to a switch."""
    ends: Counter[str | None] = Counter()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            ends[_SWITCH] += 1
        elif remote := optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            ends[pci_address(remote)] += 1
    return ends
