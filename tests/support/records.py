from datetime import UTC, datetime

from common.model.device import Device, Epoch

NOW = datetime(2026, 1, 1, tzinfo=UTC)
EPOCH = Epoch("boot-1", "load-1")


def gpu(index, **fields):
    return Device(f"GPU-{index}", "nvidia", "NVIDIA A100-SXM4-40GB", index, 40960, **fields)


def instance(index, position, profile="3g.20gb"):
    return Device(
        f"MIG-{index}-{position}",
        "nvidia",
        "NVIDIA A100-SXM4-40GB",
        index,
        19968,
        parent=f"GPU-{index}",
        profile=profile,
        instance_index=position,
    )


def by_id(*devices):
    return {device.id: device for device in devices}
