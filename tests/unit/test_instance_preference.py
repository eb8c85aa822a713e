"""Which idle MIG instances a container gets, since those in use decide what can still be cut."""

import pytest
from msgspec.structs import replace

from common.model.device import Inventory, Runtime
from common.model.health import Health
from common.model.holds import Holds
from common.model.pools import Assignment, StoredApplied
from common.model.units import SharingSpec
from common.serving.inputs import Inputs
from common.serving.offer import build_offer
from services.plugin.preference import prefer
from tests.support.records import EPOCH, NOW, by_id, gpu, instance


def chosen(layouts, size, used=(), required=()):
    """Each instance is (GPU, slice). A layout lists slices in the order of the instances' IDs."""
    instances = {
        (index, start): replace(instance(index, n, "1g.5gb"), placement=(start, 1))
        for index, starts in enumerate(layouts)
        for n, start in enumerate(starts)
    }
    ids = {place: one.id for place, one in instances.items()}
    devices = by_id(*(gpu(n, partitioned=True) for n in range(len(layouts))), *instances.values())
    inputs = Inputs(
        Inventory(EPOCH, "r", Runtime("VISIBLE", "/run/devices")),
        devices,
        dict.fromkeys(devices, Health("healthy", NOW)),
        StoredApplied(dict.fromkeys(ids.values(), Assignment("r", EPOCH, SharingSpec()))),
        Holds(EPOCH.boot, 1.0, ()),
        init_units=(),
    )
    available = [id for place, id in ids.items() if place not in used]
    offer = build_offer(inputs, EPOCH.boot)
    picks = prefer(offer, "r", available, [ids[place] for place in required], size)
    assert len(picks) == size
    return {place for place, id in ids.items() if id in picks}


@pytest.mark.parametrize("size", [2, 3])
def test_a_pods_instances_leave_the_other_half_of_their_gpu_to_a_large_one(size):
    halves = {start // 4 for _, start in chosen([(0, 4, 5, 6, 1, 2)], size)}
    assert len(halves) == 1


def test_an_instance_is_taken_beside_those_in_use():
    assert chosen([(0, 4, 2, 1)], 1, used=[(0, 0)]) == {(0, 1)}
    assert chosen([(4, 0, 2)], 1, used=[(0, 0)]) == {(0, 2)}


def test_an_init_containers_instance_is_kept_and_the_next_is_beside_it():
    assert chosen([(0, 1, 4, 5)], 2, required=[(0, 5)]) == {(0, 4), (0, 5)}


def test_fewer_gpus_count_for_more_than_neighbouring_slices():
    assert chosen([(0, 1), (0, 2, 4)], 3) == {(1, 0), (1, 2), (1, 4)}
