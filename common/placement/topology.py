"""Choose well-connected devices in polynomial time."""

import heapq
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from operator import add

from common.model.device import Device

Links = Mapping[str, Mapping[str, int]]

BEAM = 70  # eight devices have at most 70 sets of one size, so up to eight the search is complete


def best_connected(
    available: Sequence[str], required: Sequence[str], size: int, links: Links
) -> list[str]:
    """Choose `size` devices, `required` among them, by growing the most promising sets.

    The set with the best links inside it wins. Among equals, the one with the fewest links to the
    devices left behind wins, which keeps good sets whole for later pods. Earlier devices win ties.
    """
    names = list(dict.fromkeys([*required, *available]))
    fixed = len(set(required))
    if size <= fixed or size >= len(names):
        return names[: max(size, fixed)]

    scores = [[links.get(a, {}).get(b, 0) for b in names] for a in names]
    degrees = [sum(row) for row in scores]
    # Inner links weigh more than all degrees together, so degrees only break ties.
    scale = sum(degrees) + 1
    weights = [[score * scale for score in row] for row in scores]

    # A set is a bit mask. With it go its value, and what each other device would add to that.
    bits = [1 << position for position in range(len(names))]
    gains = [sum(row[:fixed]) - degree for row, degree in zip(weights, degrees, strict=True)]
    beam = {sum(bits[:fixed]): (0, gains)}
    is_complete = math.comb(len(names) - fixed, size - fixed) <= BEAM
    for still_to_add in reversed(range(size - fixed)):
        # A search that drops no set need reach each only once: by adding devices in rising order.
        end = len(names) - still_to_add if is_complete else len(names)
        grown = {
            (more := members | bits[device]): (-(value + gains[device]), more, members, device)
            for members, (value, gains) in beam.items()
            for device in range(members.bit_length() if is_complete else 0, end)
            if not members & bits[device]
        }
        best = heapq.nsmallest(BEAM if still_to_add else 1, grown.values())
        beam = {
            members: (-cost, list(map(add, beam[before][1], weights[device])))
            for cost, members, before, device in best
        }
    (chosen,) = beam
    return [name for name, bit in zip(names, bits, strict=True) if chosen & bit]


def in_neighbouring_slices(
    chosen: Sequence[str], required: Container[str], free: Container[str], devices: Iterable[Device]
) -> list[str]:
    """Swap chosen MIG instances for free ones of the same GPU and profile that lie closer together.

    Numbers do not follow slices, and one in use in each half leaves no room for a large instance.
    """
    groups: defaultdict[tuple[str | None, str | None], dict[str, int]] = defaultdict(dict)
    for device in devices:
        if device.placement:
            groups[device.parent, device.profile][device.id] = device.placement[0]
    result = list(chosen)
    for starts in groups.values():
        if places := [n for n, id in enumerate(chosen) if id in starts and id not in required]:
            fixed = [id for id in starts if id in required or id not in free]
            # Instances are aligned, so the more leading bits two starts share, the closer they are.
            most = max(starts.values()).bit_length()
            links = {
                a: {b: most - (starts[a] ^ starts[b]).bit_length() for b in starts if b != a}
                for a in starts
            }
            best = best_connected(list(starts), fixed, len(fixed) + len(places), links)
            for place, id in zip(places, best[len(fixed) :], strict=True):
                result[place] = id
    return result
