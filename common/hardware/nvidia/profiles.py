"""A GPU's MIG profiles, as its driver lists them."""

import math
from typing import Any

import pynvml

from common.hardware.nvidia.calls import optional

_ATTRIBUTES = {7: "+me", 8: "+me", 10: "+gfx", 11: "+gfx", 12: "+gfx", 17: "+gfx"}
_ATTRIBUTES |= {13: "-me", 14: "-me", 15: "+me.all", 16: "+me.all"}


def profile_names(gpu: Any, total_mib: int) -> dict[int, str]:
    """Names by profile ID. The query takes an enum, and every other call the ID."""
    names = {}
    for enum in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
        query = pynvml.nvmlDeviceGetGpuInstanceProfileInfo
        if info := optional(query, gpu, enum) or optional(query, gpu, enum, 1):
            given = getattr(info, "name", "").removeprefix("MIG ")
            whole_mib = max(total_mib, info.memorySizeMB)  # the GPU may refuse to tell its own
            names[info.id] = given or computed_name(
                enum, info.sliceCount, info.memorySizeMB, whole_mib
            )
    return names


def computed_name(enum: int, slices: int, memory_mib: int, total_mib: int) -> str:
    """The name for drivers that give none. It rounds half up, which `round` does not."""
    eighths = math.ceil(8 * memory_mib / total_mib)
    gigabytes = math.floor(eighths * math.ceil(total_mib / 1024) / 8 + 0.5)
    return f"{slices}g.{gigabytes}gb{_ATTRIBUTES.get(enum, '')}"
