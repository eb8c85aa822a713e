"""Choose well-connected devices in polynomial time."""

from collections.abc import Mapping, Sequence

Links = Mapping[str, Mapping[str, int]]


def best_connected(
    available: Sequence[str], required: Sequence[str], size: int, links: Links
) -> list[str]:
    """Choose `size` devices, `required` among them.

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

    best_value, best = None, []
    for seed in range(fixed, len(names)):
        search = _Search(weights, degrees)
        for member in (*range(fixed), seed):
            search.add(member)
        search.grow_to(size)
        search.swap_while_better(fixed)
        if best_value is None or search.value > best_value:
            best_value, best = search.value, search.members
    return [names[member] for member in sorted(best)]


class _Search:
    """A set, its value, and what each device adds or would add to that value."""

    def __init__(self, weights: list[list[int]], degrees: list[int]) -> None:
        self._weights = weights
        self._gains = [-degree for degree in degrees]
        self._outside = list(range(len(degrees)))
        self.members: list[int] = []
        self.value = 0

    def add(self, device: int) -> None:
        self.value += self._gains[device]
        self._gains = [g + w for g, w in zip(self._gains, self._weights[device], strict=True)]
        self._outside.remove(device)
        self.members.append(device)

    def grow_to(self, size: int) -> None:
        while len(self.members) < size:
            self.add(max(self._outside, key=self._gains.__getitem__))

    def swap_while_better(self, fixed: int) -> None:
        for _ in self._gains:  # the bound keeps the worst case polynomial
            gains, weights = self._gains, self._weights
            profit, old, new = max(
                (gains[new] - weights[old][new] - gains[old], old, new)
                for old in self.members[fixed:]
                for new in self._outside
            )
            if profit <= 0:
                return
            self._remove(old)
            self.add(new)

    def _remove(self, device: int) -> None:
        self._gains = [g - w for g, w in zip(self._gains, self._weights[device], strict=True)]
        self.value -= self._gains[device]
        self.members.remove(device)
        self._outside.append(device)
