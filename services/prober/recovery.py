"""Take back from Redis the cards that were lost with the prober's file, and do not answer. Pure.

Their pods may run on. The other services would take a card that is not listed for one that is gone.
"""

from datetime import datetime

from msgspec.structs import replace

from common.model.device import family
from common.model.health import Health, Trouble
from common.store import keys
from common.store.node import View
from services.prober.state import KnownCard, ProberState

RECOVERY_KEYS = (keys.INVENTORY, keys.DEVICES, keys.PARTITIONS, keys.ATTRIBUTES)
UNSEEN = Trouble("it has not answered since the prober lost its file", "wait for discovery")


def taken_back(state: ProberState, view: View, now: datetime) -> ProberState:
    inventory, devices, attributes = view[keys.INVENTORY], view[keys.DEVICES], view[keys.ATTRIBUTES]
    if inventory is None or inventory.epoch != state.epoch:
        return state
    cards = {}
    for uuid in (inventory.nodes.keys() & devices.keys()) - state.cards.keys():
        if not devices[uuid].parent:
            ids = sorted(family(uuid, devices), key=lambda id: devices[id].position)
            cards[uuid] = KnownCard(
                tuple(devices[id] for id in ids),
                {id: inventory.nodes[id] for id in ids if id in inventory.nodes},
                Health("unhealthy", now, UNSEEN.reason, UNSEEN.next_action),
                partitioning=view[keys.PARTITIONS].get(uuid),
                trouble=UNSEEN,
                attributes={id: attributes[id] for id in ids if id in attributes},
                topologies={id: own for id, own in inventory.topologies.items() if id in ids},
            )
    return replace(state, cards=state.cards | cards)
