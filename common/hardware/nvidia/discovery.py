"""Describe one GPU and the MIG instances that it has."""

from collections.abc import Iterator
from typing import Any, Literal

import pynvml
from msgspec.structs import replace

from common.hardware.backend import Card
from common.hardware.nvidia.calls import field_value, optional
from common.hardware.nvidia.files import DriverTree
from common.hardware.nvidia.profiles import profile_names
from common.hardware.nvidia.readings import MIB, memory_of, read_gpu, read_instance
from common.hardware.nvidia.xids import RECOVERY_ACTIONS
from common.model.device import Device, DeviceNode
from common.model.health import Trouble

VENDOR = "nvidia"


def pci_address(info: Any) -> str:
    """As sysfs spells it: lower case, with a domain of four digits."""
    domain, _, rest = str(info.busId).lower().partition(":")
    return f"{int(domain or '0', 16):04x}:{rest}"


def inspect_gpu(handle: Any, index: int, tree: DriverTree) -> Card:
    minor = pynvml.nvmlDeviceGetMinorNumber(handle)
    gpu = _describe(handle, index, minor, tree)
    devices = [gpu]
    nodes: dict[str, tuple[DeviceNode, ...]] = {gpu.id: (tree.node(f"nvidia{minor}"),)}
    readings = {gpu.id: read_gpu(handle)}
    for instance, instance_handle, gi, ci in _instances(handle, gpu):
        devices.append(instance)
        nodes[instance.id] = nodes[gpu.id] + tree.capability_nodes(minor, gi, ci)
        readings[instance.id] = read_instance(instance_handle)
    return Card(tuple(devices), nodes, readings, _recovery(handle))


def _describe(handle: Any, index: int, minor: int, tree: DriverTree) -> Device:
    memory = memory_of(handle)
    address = pci_address(pynvml.nvmlDeviceGetPciInfo(handle))
    mig_mode = optional(pynvml.nvmlDeviceGetMigMode, handle)
    return Device(
        id=pynvml.nvmlDeviceGetUUID(handle),
        vendor=VENDOR,
        model=pynvml.nvmlDeviceGetName(handle),
        index=index,
        memory_mib=memory.total // MIB if memory else 0,  # unified-memory cards report none
        reserved_mib=getattr(memory, "reserved", 0) // MIB,
        numa_node=tree.numa_node(address),
        pci_address=address,
        minor=minor,
        partitioned=bool(mig_mode and mig_mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE),
    )


def _instances(handle: Any, gpu: Device) -> Iterator[tuple[Device, Any, int, int]]:
    if not gpu.partitioned:
        return
    names = profile_names(handle, gpu.memory_mib)
    for position in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, position)
            uuid = pynvml.nvmlDeviceGetUUID(instance)
            gi = pynvml.nvmlDeviceGetGpuInstanceId(instance)
            ci = pynvml.nvmlDeviceGetComputeInstanceId(instance)
            size = pynvml.nvmlDeviceGetAttributes(instance)
            info = pynvml.nvmlGpuInstanceGetInfo(pynvml.nvmlDeviceGetGpuInstanceById(handle, gi))
        except pynvml.NVMLError_NotFound:
            continue  # a gap in the list, or an instance that is being destroyed
        profile = names.get(info.profileId, f"{size.gpuInstanceSliceCount}g")
        if size.computeInstanceSliceCount != size.gpuInstanceSliceCount:
            profile = f"{size.computeInstanceSliceCount}c.{profile}"
        device = replace(
            gpu,
            id=uuid,
            memory_mib=size.memorySizeMB,
            reserved_mib=0,
            partitioned=False,
            parent=gpu.id,
            profile=profile,
            instance_index=position,
            placement=(info.placement.start, info.placement.size),
        )
        yield device, instance, gi, ci


def _recovery(handle: Any) -> Trouble | Literal["not needed", "unknown"]:
    action = field_value(handle, pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)
    if action in RECOVERY_ACTIONS:
        return RECOVERY_ACTIONS[action]
    return "not needed" if action == 0 else "unknown"
