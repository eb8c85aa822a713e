"""Record a node's usage, on disk and in Redis. The caller reads the clocks and the ledger."""

import secrets
import threading
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from common.config.settings import Settings
from common.model.record import Count, Record
from common.model.usage import DAY, HOUR, Seconds, UsageSegment
from common.model.usage_index import HEARD_SECONDS, UsageIndex, united
from common.statefile import StateFile
from common.store.connection import Server
from common.store.usage import Found, UsageCopy
from services.reporter.usage.archive import Archive, Files
from services.reporter.usage.clock import STEP_SECONDS, UsageClock
from services.reporter.usage.gaps import gaps_of
from services.reporter.usage.holdings import Holder, Holding
from services.reporter.usage.meter import GAP_SECONDS, MOST_SPANS, Meter

_DAYS = 2**21  # more than a date can number


class Progress(Record, frozen=True):
    """What usage.json holds, by which a restart within the same boot goes on."""

    looked: Seconds  # when the last sample was taken
    node: str = ""
    boot: str = ""
    offset: Annotated[float, Meta(ge=-(2**37), le=2**37)] = 0.0  # of the UsageClock
    confirmed: bool = False
    first_id: Count = 0  # the ID of a present segment is this plus its day
    order: tuple[Count, ...] = ()  # of the segments
    trimmed: bool = False
    serial: Count = 0  # of the last index that Redis took


class Recorder:
    """One thread may sample while another saves and sends."""

    def __init__(
        self,
        settings: Settings,
        server: Server,
        files: Files,
        boot: str,
        wall: float,
        monotonic: float,
    ) -> None:
        self._node, self._boot, self._files = settings.node_name, boot, files
        self._kept_days = settings.usage_days
        self._copy = UsageCopy(server, self._node)
        self._file = StateFile(settings.state_dir / "usage.json", Progress)
        self._archive = Archive(settings.state_dir / "usage", self._node, self._kept_days, files)
        self._sampling, self._archiving = threading.Lock(), threading.Lock()
        self._changed: dict[int, UsageSegment] = {}
        self._is_sent, self._serial = False, 0
        self._may_be_shared = bool(settings.cluster_redis_url or settings.redis_url)
        self._wall_ahead, self._jumped_at = 0.0, -GAP_SECONDS
        self._clock, self._first_id = UsageClock(wall - monotonic), _new_first_id()
        self._meter = Meter({}, None)
        progress = files.load(self._file)
        self._resume(progress or Progress(0), wall, monotonic)
        self._is_new = progress is None
        self._until = self._meter.sampled_at or 0.0

    def _resume(self, progress: Progress, wall: float, monotonic: float) -> None:
        """Across a reboot, or under another name, nothing tells how much time has passed."""
        day, recent, left_open = int(progress.looked // DAY), {}, []
        for segment in self._archive.load(progress.order):
            if not segment.id:
                left_open += [i for i in segment.intervals if i.state != "ended"]
            elif segment.id == progress.first_id + segment.day and segment.day >= day - 1:
                recent[segment.day] = segment
        self._archive.is_trimmed |= progress.trimmed and progress.node == self._node
        self._serial = progress.serial if progress.node == self._node else 0
        last = max([progress.looked, *(end for s in recent.values() for _, end in s.watched)])
        is_same_run = (progress.node, progress.boot) == (self._node, self._boot) and day in recent
        if is_same_run and last <= monotonic + progress.offset + STEP_SECONDS:
            self._clock = UsageClock(progress.offset, progress.confirmed)
            self._first_id, self._meter = progress.first_id, Meter(recent, last)
        elif not progress.node and 0 <= wall - progress.looked < min(monotonic, HOUR):
            # An upgrade from release 0.1.0, a moment ago: its pods go on where it stopped.
            last = max([progress.looked, *(i.end for i in left_open if i.end <= wall)])
            opened = (replace(i, start=last, hours=()) for i in left_open if i.end == last)
            self._meter = Meter({int(last // DAY): UsageSegment(tuple(opened))}, last)

    def is_after_gap(self, monotonic: float) -> bool:
        last = self._meter.sampled_at
        return not self._is_new if last is None else self._now(monotonic) - last > GAP_SECONDS

    def sample(
        self,
        holdings: Mapping[Holder, Holding],
        wall: float,
        monotonic: float,
        may_be_stale: bool = False,
    ) -> bool:
        """True if an interval began or ended."""
        with self._sampling:
            changed = self._sample(holdings, wall, monotonic, may_be_stale)
            if self._clock.should_follow(wall, monotonic):
                self._sample({}, wall, monotonic)
                self._collect()
                self._clock.follow(wall, monotonic)
                self._first_id, self._meter = _new_first_id(), Meter({}, None)
                self._sample(holdings, wall, monotonic)
                changed = True
        return changed

    def _sample(
        self,
        holdings: Mapping[Holder, Holding],
        wall: float,
        monotonic: float,
        may_be_stale: bool = False,
    ) -> bool:
        now = self._now(monotonic)
        if abs(wall - now - self._wall_ahead) > STEP_SECONDS:
            self._jumped_at = monotonic
        self._wall_ahead = ahead = wall - now
        # The ledger dates an allocation by the wall clock. Near a jump, count from first sight.
        is_steady = monotonic - self._jumped_at > GAP_SECONDS
        dated = {
            holder: holding._replace(
                since=holding.since - ahead if is_steady else now, is_dated=is_steady
            )
            for holder, holding in holdings.items()
        }
        return self._meter.sample(dated, now, may_be_stale)

    def _now(self, monotonic: float) -> float:
        return round(max(0, monotonic + self._clock.offset), 3)

    def _collect(self) -> None:
        for day, segment in self._meter.take_changed().items():
            id = self._first_id + day
            self._changed[id] = replace(segment, id=id, node=self._node, skew=self._clock.skew)

    def save(self) -> None:
        with self._archiving:
            with self._sampling:
                self._collect()
                changed, self._changed = self._changed, {}
                looked, clock = self._meter.sampled_at, self._clock
                run = self._node, self._boot, clock.offset, clock.is_confirmed, self._first_id
            for segment in changed.values():
                self._archive.put(segment)
                self._is_sent = False
            self._archive.trim()
            self._archive.save()
            if looked is not None:
                self._until, order = looked, tuple(self._archive.kept)
                self._files.save(
                    self._file,
                    Progress(looked, *run, order, self._archive.is_trimmed, self._serial),
                )

    def send(self, monotonic: float) -> None:
        """Take what only Redis has, as after a reimage, and then make its copy equal to ours."""
        if not self._until or (self._is_sent and self._copy.is_intact()):
            return
        self._is_sent = False
        found = self._copy.look()
        with self._sampling:
            agrees, now = self._clock.compare(found.time, monotonic), self._now(monotonic)
            idle = self._meter.idle()
        self._adopt(found)
        heard = united([*found.index.heard, *([(now, now)] if agrees else ())], HEARD_SECONDS)
        with self._archiving:
            kept = list(self._archive.kept.values())
            gaps = gaps_of([(k.packed.entry, k.outline) for k in kept], self._archive.is_trimmed)
            dropped = set(self._archive.dropped)
        losses = list(found.index.losses)
        if found.index.serial < self._serial and self._may_be_shared:
            # Redis may then have lost all trace of another node, too.
            kept_until = found.index.heard[-1][1] if found.index.heard else 0
            losses = united([*losses, (min(kept_until, now), now)])
            if len(losses) > MOST_SPANS:
                losses[:2] = [(losses[0][0], losses[1][1])]
        index = UsageIndex(
            gaps=tuple(gaps),
            until=self._until,
            idle=idle,
            heard=tuple(heard[-MOST_SPANS:]),
            kept_days=self._kept_days,
            serial=min(max(found.index.serial, self._serial) + 1, 2**53),
            losses=tuple(losses),
        )
        self._copy.write(index, [k.packed for k in kept], found)
        self._archive.dropped -= dropped
        self._is_sent, self._serial = True, index.serial

    def _adopt(self, found: Found) -> None:
        archive, present = self._archive, range(self._first_id, self._first_id + _DAYS)
        ends = {entry.id: entry.end for entry in found.index.entries}
        archive.is_trimmed |= any(reason == "expired" for reason, _, _ in found.index.gaps)
        for id in sorted({*found.ids, *ends} - archive.dropped):
            own = archive.kept.get(id)
            if own is None or (id not in present and ends.get(id, 0) > own.packed.entry.end):
                self._take(self._copy.segment(id), present)
        for day in found.old_days:
            segment = self._copy.old_day(day)
            if segment is None or not archive.has_later_copy(segment):
                self._take(segment, present)

    def _take(self, segment: UsageSegment | None, present: range) -> None:
        with self._archiving:
            if segment is None:
                self._archive.is_trimmed = True
            elif segment.id not in self._archive.dropped and self._archive.is_news(segment):
                self._archive.adopt(segment, present)
                self._archive.save()


def _new_first_id() -> int:
    return 2**52 + secrets.randbelow(2**52 - _DAYS)
