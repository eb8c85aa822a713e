"""Turn samples of the ledger into intervals of usage. Pure: the caller gives a monotonic time."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from common.model.usage import DAY, HOUR, MANY, Span, UsageInterval, UsageSegment
from common.process.service import TICK_SECONDS
from services.reporter.usage.holdings import Holder, Holding

GAP_SECONDS = 10.0  # between two samples; after a longer one no one knows what the devices did
MOST_INTERVALS = 2000  # in a day
MOST_LABELLED = 250  # sets of labels among the sums; those with fewer hours are joined without
MOST_SPANS = 50  # in a day


class Meter:
    """Keeps an open interval for each pod's share of a device, and the ended ones by day."""

    def __init__(self, days: Mapping[int, UsageSegment], last: float | None) -> None:
        self.sampled_at = last
        self._ended = {d: [i for i in s.intervals if i.state == "ended"] for d, s in days.items()}
        self._open = {
            _holder(i): i for s in days.values() for i in s.intervals if i.state != "ended"
        }
        self._watched = {day: list(segment.watched) for day, segment in days.items()}
        starts = (spans[0][0] for spans in self._watched.values() if spans)
        self._first_sampled_at = min(starts, default=last)
        self._busy: dict[Holder, float | None] = {}  # as of the last sample
        self._touched: set[int] = set()

    def sample(
        self, holdings: Mapping[Holder, Holding], now: float, may_be_stale: bool = False
    ) -> bool:
        """Count the time since the last sample. True if an interval began or ended."""
        last = now if self.sampled_at is None else self.sampled_at
        if self._first_sampled_at is None:
            self._first_sampled_at = now
        if may_be_stale:  # an old ledger has pods that have ended, but none that has just begun
            holdings = {
                holder: one
                for holder, one in holdings.items()
                if holder in self._open or (one.is_dated and one.since >= last)
            }
        now = max(now, last)
        watched = now - last <= GAP_SECONDS
        self._watch(last if watched else now, now)
        changed = False
        for holder, interval in list(self._open.items()):
            holding = holdings.get(holder)
            stayed = holding is not None and (watched or holding.since <= interval.end)
            if watched or stayed:  # or else it ended unseen, and counts as far as it was seen
                # A sample that is later than a tick has missed the end, and must not bill for that.
                until = now if stayed else min(now, last + TICK_SECONDS)
                self._extend(holder, until, self._busy.get(holder) if watched else None)
            if not (holding and stayed) or _differs(holding, interval):
                self._end(holder)
                changed = True
            elif not (interval.resource and interval.labels):  # they may be learnt late
                labels = interval.labels or holding.labels
                now_known = replace(self._open[holder], resource=holding.resource, labels=labels)
                self._open[holder] = now_known
        for holder, holding in holdings.items():
            if holder not in self._open and holding.model:  # what has gone has no weight to tell
                self._begin(holder, holding, now)
                changed = True
        self._busy, self.sampled_at = {holder: h.busy for holder, h in holdings.items()}, now
        return changed

    def idle(self) -> tuple[UsageInterval, ...]:
        return tuple(replace(i, hours=()) for i in self._open.values() if i.state == "idle")

    def take_changed(self) -> dict[int, UsageSegment]:
        """The days that differ since the last call. Older ones are then left to the caller."""
        changed, self._touched = {day: self._day(day) for day in sorted(self._touched)}, set()
        today = int((self.sampled_at or 0) // DAY)
        self._ended = {day: intervals for day, intervals in self._ended.items() if day >= today - 1}
        self._watched = {day: spans for day, spans in self._watched.items() if day >= today - 1}
        return changed

    def _day(self, day: int) -> UsageSegment:
        ended = self._ended.setdefault(day, [])
        if len(ended) > MOST_INTERVALS:
            ended[:] = _merged(ended[: -MOST_INTERVALS // 2]) + ended[-MOST_INTERVALS // 2 :]
        intervals = (*ended, *(i for i in self._open.values() if i.start // DAY == day))
        return UsageSegment(intervals, day=day, watched=tuple(self._watched.get(day, ())))

    def _watch(self, start: float, end: float) -> None:
        for day in range(int(start // DAY), int(end // DAY) + 1):
            spans: list[Span] = self._watched.setdefault(day, [])
            begun = spans.pop()[0] if spans and spans[-1][1] >= start else max(start, day * DAY)
            if len(spans) >= MOST_SPANS:  # that time is then reported as missing, though it is not
                spans.remove(min(spans[1:], key=lambda span: span[1] - span[0]))
            spans.append((begun, min(end, (day + 1) * DAY)))
            self._touched.add(day)

    def _begin(self, holder: Holder, holding: Holding, now: float) -> None:
        recent = (interval for intervals in self._ended.values() for interval in intervals)
        counted = max((i.end for i in recent if _holder(i) == holder), default=0)
        start, model = min(now, max(holding.since, counted)), holding.model or ""
        # The ledger may be a little late. But a start long before a sample that lacked the pod is
        # wrong, as when a restarted ledger goes by an earlier pod's call, and would bill an outage.
        last = self.sampled_at
        if last is None or start < last - (GAP_SECONDS if now - last <= GAP_SECONDS else 0):
            start = now
        # What lies before the first sample may be in another segment, as after a lost usage.json.
        start = max(start, self._first_sampled_at or 0)
        interval = UsageInterval(*holder, model, holding.weight, start, start)
        self._open[holder] = replace(interval, resource=holding.resource, labels=holding.labels)
        self._extend(holder, now, None)

    def _extend(self, holder: Holder, until: float, busy: float | None) -> None:
        interval = self._open[holder]
        self._touched.add(int(interval.start // DAY))
        while interval.end < until:
            if interval.end // DAY != interval.start // DAY:
                self._open[holder] = interval
                self._end(holder)
                interval = replace(interval, start=interval.end, hours=())
                self._touched.add(int(interval.start // DAY))
            interval = _through(interval, min(until, (interval.end // HOUR + 1) * HOUR), busy)
        self._open[holder] = interval

    def _end(self, holder: Holder) -> None:
        interval = replace(self._open.pop(holder), state="ended")
        self._ended.setdefault(int(interval.start // DAY), []).append(interval)
        self._touched.add(int(interval.start // DAY))


def _holder(interval: UsageInterval) -> Holder:
    return interval.namespace, interval.pod, interval.device


def _differs(holding: Holding, interval: UsageInterval) -> bool:
    """In something that is known of both."""
    names = (holding.resource, interval.resource), (holding.labels, interval.labels)
    has_other_weight = bool(holding.model) and holding.weight != interval.weight
    return has_other_weight or any(new and old and new != old for new, old in names)


def _through(interval: UsageInterval, end: float, busy: float | None) -> UsageInterval:
    """The interval extended to `end`, which lies within its last clock hour."""
    seconds = end - interval.end
    if busy is None:
        return replace(interval, end=end, state="unknown")
    position = int(interval.end // HOUR - interval.start // HOUR)
    hours = [*interval.hours, *[(0, 0)] * (position + 1 - len(interval.hours))]
    measured, used = hours[position]
    hours[position] = (
        measured + round(1000 * seconds * interval.weight),
        used + round(1000 * seconds * busy),
    )
    idle = 0.0 if busy else round(interval.idle_seconds + seconds, 3)
    state = "busy" if busy else "idle"
    return replace(interval, end=end, hours=tuple(hours), idle_seconds=idle, state=state)


def _merged(intervals: Sequence[UsageInterval]) -> list[UsageInterval]:
    """One for each namespace, model, resource and set of labels, with the same totals."""
    sizes: defaultdict[str, float] = defaultdict(float)
    for interval in intervals:
        sizes[interval.labels] += interval.weight * (interval.end - interval.start)
    kept = set(heapq.nlargest(MOST_LABELLED, sizes, key=sizes.__getitem__))
    groups: dict[tuple[str, str, str, str], list[UsageInterval]] = {}
    for i in intervals:
        labels = i.labels if i.labels in kept else ""
        groups.setdefault((i.namespace, i.model, i.resource, labels), []).append(i)
    merged = []
    for (namespace, model, resource, labels), group in groups.items():
        start, end = min(i.start for i in group), max(i.end for i in group)
        hours = [(0, 0)] * int(end // HOUR - start // HOUR + 1)
        for interval in group:
            offset = int(interval.start // HOUR - start // HOUR)
            for n, (measured, used) in enumerate(interval.hours, offset):
                hours[n] = hours[n][0] + measured, hours[n][1] + used
        weight = sum(i.weight * (i.end - i.start) for i in group) / (end - start or 1)
        one = UsageInterval(namespace, MANY, "", model, weight, start, end, tuple(hours))
        merged.append(replace(one, state="ended", resource=resource, labels=labels))
    return merged
