"""GPUs that exist only as a table, for planning with no node at hand."""

from common.hardware.simulator.models import MODELS, SUBSYSTEM_ID, parse_simulation
from common.model.partition import Partitioning, Profile


def offline_gpus(simulate: str) -> list[Partitioning]:
    models = [MODELS[name] for name in parse_simulation(simulate).models]
    return [
        Partitioning(
            gpu=f"GPU-{index}",
            index=index,
            model=model.product,
            pci_ids=(model.pci_id, SUBSYSTEM_ID),
            capable=bool(model.profiles),
            profiles=tuple(
                Profile(p.name, p.slices, p.memory_mib, p.most, p.starts, p.size)
                for p in model.profiles
            ),
        )
        for index, model in enumerate(models)
    ]
