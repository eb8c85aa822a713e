import struct
import zlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import UserError
from common.model.allocation import Allocation
from common.model.health import Health
from common.model.pools import Applied, Assignment
from common.model.readings import DeviceProcess, Readings
from common.model.units import SharingSpec
from common.model.usage import (
    DAY,
    HOUR,
    NOTHING,
    UsageInterval,
    UsageSegment,
    figures_of,
    hourly,
    plus,
    total,
)
from common.model.usage_index import EarlierSeries
from common.store.usage_format import unpack
from common.views.csv_text import as_csv
from common.views.usage_groups import parse_groupings
from common.views.usage_question import Period
from services.reporter.usage.holdings import Holding, holdings_of
from services.reporter.usage.meter import MOST_INTERVALS, MOST_LABELLED, Meter
from tests.support.records import EPOCH, NOW, by_id, gpu

MIDNIGHT = NOW.timestamp()


class Script:
    """Pods as (name, start, end, weight, busy), in seconds from midnight."""

    def __init__(self, *pods):
        self.pods, self.days, self.meter = pods, {}, Meter({}, None)

    def run(self, start, end, step=2):
        for now in range(start, end + 1, step):
            holdings = {
                ("team", name, "GPU-0"): Holding("A100", weight, MIDNIGHT + begun, busy)
                for name, begun, over, weight, busy in self.pods
                if begun <= now < over
            }
            self.meter.sample(holdings, MIDNIGHT + now)
        self.days |= self.meter.take_changed()
        return self

    def restart(self):
        self.meter = Meter(self.days, self.meter.sampled_at)
        return self

    def intervals(self):
        return [interval for day in self.days.values() for interval in day.intervals]

    def seconds(self, start=-DAY, end=3 * DAY, by="pod"):
        """Allocated, used, idle and unknown."""
        sums = {}
        for interval in self.intervals():
            figures = figures_of(interval, MIDNIGHT + start, MIDNIGHT + end)
            sums[getattr(interval, by)] = plus(sums.get(getattr(interval, by), NOTHING), figures)
        return {
            name: (all / 1000, used / 1000, idle / 1000, (all - measured) / 1000)
            for name, (all, measured, used, idle) in sums.items()
            if all
        }


def test_a_scripted_history_is_matched_to_the_second_across_midnight_and_a_restart():
    script = Script(
        ("whole", -3600, 7200, 1, 0.5),
        ("quarter", 100, 500, 0.25, 0),
        ("unreadable", 0, 1000, 1, None),
        ("began-unseen", 2100, 3000, 1, 1),
        ("ended-unseen", 1000, 2200, 1, 1),
    )
    script.run(-3610, 2000).restart().run(2400, 7300)
    assert script.seconds() == {
        "whole": (10800, 5200, 5200, 400),
        "quarter": (100, 0, 100, 0),
        "unreadable": (1000, 0, 0, 1000),
        "began-unseen": (900, 600, 0, 300),
        "ended-unseen": (1000, 1000, 0, 0),
    }
    assert script.seconds(-30, 0) == {"whole": (30, 15, 15, 0)}


@pytest.mark.parametrize("back", [104, 500])
def test_a_new_pod_is_not_billed_from_a_time_at_which_it_was_seen_not_to_be_there(back):
    """Just after a restart, the ledger may date it by an earlier pod's Allocate call."""
    script = Script().run(0, 100).restart()
    script.pods = [("new", 50, 9999, 1, 1)]
    assert script.run(back, back + 20).seconds()["new"][0] == 20


def test_a_pod_that_ends_during_a_short_outage_is_not_billed_until_the_end_of_that():
    script = Script(("ended", 0, 101, 1, 1), ("stayed", 0, 9999, 1, 1))
    seconds = script.run(0, 100).restart().run(110, 120).seconds()
    assert (seconds["ended"][0], seconds["stayed"][0]) == (102, 120)


def test_time_without_samples_is_not_noted_as_watched():
    script = Script().run(-20, 20).restart().run(28, 40).restart().run(60, 70)
    spans = [span for day in script.days.values() for span in day.watched]
    assert [(a - MIDNIGHT, b - MIDNIGHT) for a, b in spans] == [(-20, 0), (0, 40), (60, 70)]


def test_a_day_of_very_many_pods_is_bounded_and_keeps_its_totals():
    script = Script()
    for n in range(MOST_INTERVALS + 50):
        script.pods = [(f"p{n}", 10 * n, 10 * n + 4, 1, 0.5)]
        script.run(10 * n, 10 * n + 4)
    assert len(script.intervals()) <= MOST_INTERVALS
    total = 4 * (MOST_INTERVALS + 50)
    assert script.seconds(by="namespace") == {"team": (total, total / 2, total / 2, 0)}


@pytest.mark.parametrize(
    ("readings", "busy"),
    [
        (Readings(), [None, None]),
        (Readings(utilization_percent=0), [0, 0]),
        (Readings(utilization_percent=80), [None, None]),
        (Readings(0, 80, processes=(DeviceProcess(1, 9, "python", "a"),)), [0.4, 0]),
        (
            Readings(0, 80, processes=(DeviceProcess(1, 9, "python", "a"), DeviceProcess(2, 9))),
            [None, None],
        ),
    ],
)
def test_shares_are_weighted_and_load_goes_to_those_with_a_process(readings, busy):
    entries = [
        Allocation("r", "GPU-0", units, "active", "team", pod, pod, "main", NOW)
        for pod, units in (("a", ("u0",)), ("b", ("u1", "u2")))
    ]
    applied = Applied({"GPU-0": Assignment("r", EPOCH, SharingSpec("replicas", 4))})
    found = holdings_of(entries, by_id(gpu(0, fraction=0.5)), applied, {"GPU-0": readings}, {}, {})
    assert [(h.weight, h.busy) for h in found.values()] == [(0.125, busy[0]), (0.25, busy[1])]


def sample(meter, now, verdict=None, labels="team=a", devices=None, state="healthy"):
    """One pod, which has had its GPU since midnight."""
    health = Health("unhealthy" if verdict else state, NOW, verdict=verdict)
    devices = by_id(gpu(0)) if devices is None else devices
    state = "active" if devices and health.runs_work else "device-lost"
    entry = Allocation("a.b/gpu", "GPU-0", ("GPU-0",), state, "team", "a", "uid", "main", NOW)
    readings, verdicts = {"GPU-0": Readings(0, 100)}, {"GPU-0": health}
    found = holdings_of([entry], devices, Applied(), readings, verdicts, {"uid": labels})
    meter.sample(found, MIDNIGHT + now)


@pytest.mark.parametrize(
    ("trouble", "seconds"),
    [
        ({"verdict": "reset"}, 6),
        ({"verdict": "reboot"}, 6),
        ({"verdict": "isolated"}, 6),
        ({"devices": {}}, 6),
        ({"state": "unhealthy"}, 6),
        ({"verdict": "finish"}, 10),
    ],
)
def test_time_on_a_dead_device_is_not_billed_nor_made_up_for_later(trouble, seconds):
    script = Script()
    for now in range(11):
        sample(script.meter, now, **(trouble if 3 <= now < 7 else {}))
    script.days = script.meter.take_changed()
    assert script.seconds() == {"a": (seconds, seconds, 0, 0)}


def test_labels_may_be_learnt_late_or_be_unknown_for_a_while_and_a_change_counts_from_then_on():
    script = Script()
    for now, labels in enumerate(["", "team=a", "", "team=a", "team=b", "team=b", "team=b"]):
        sample(script.meter, now, labels=labels)
    script.days = script.meter.take_changed()
    assert script.seconds(by="labels") == {"team=a": (4, 4, 0, 0), "team=b": (2, 2, 0, 0)}
    assert list(script.seconds(by="resource")) == ["a.b/gpu"]


def test_a_day_is_bounded_though_each_pod_has_another_label_and_the_large_groups_keep_theirs():
    script, count = Script(), MOST_INTERVALS + 50
    for n in range(count):
        holding = Holding("A100", 1, MIDNIGHT + 2 * n, 1, "a.b/gpu", f"app={n if n % 9 else 'big'}")
        script.meter.sample({("team", f"p{n}", "GPU-0"): holding}, MIDNIGHT + 2 * n)
    script.days = script.meter.take_changed()
    assert len(script.intervals()) <= MOST_INTERVALS // 2 + MOST_LABELLED + 2
    assert script.seconds(by="resource")["a.b/gpu"][0] == pytest.approx(2 * (count - 1))
    assert script.seconds(by="labels")["app=big"][0] == pytest.approx(2 * len(range(0, count, 9)))


@pytest.mark.parametrize(
    ("given", "by"),
    [
        ([], "namespace"),
        (["node", "Resource"], "node,resource"),
        (["label:a.b/Team, model"], "label:a.b/Team,model"),
        (["model", "namespace", "pod"], "pod,model"),
        (["node", "node"], "node"),
    ],
)
def test_groupings(given, by):
    assert parse_groupings(given) == by


@pytest.mark.parametrize(
    ("given", "words"),
    [("team", "label:KEY"), ("label:", "key"), ("label:a=b", "key"), ("pod,node,model", "two")],
)
def test_a_wrong_grouping_is_refused_with_its_fix(given, words):
    with pytest.raises(UserError, match=words):
        parse_groupings([given])


def test_periods():
    assert Period.parse("2h", None, 10000) == (2800, 10000)
    assert Period.parse("2026-01-01", "2026-01-01T02:00+01:00", 0) == (MIDNIGHT, MIDNIGHT + 3600)
    for since, until in (("1h", "2h"), ("soon", None), ("0001-01-01", None), ("999d", None)):
        with pytest.raises(UserError):
            Period.parse(since, until, MIDNIGHT)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1"])
def test_a_formula_stays_text(text):
    assert as_csv(["a", "b"], [{"a": text, "b": -1}]) == f'"a","b"\r\n"\'{text}",-1\r\n'


TIMES = st.integers(0, 4 * 24).map(lambda quarters: MIDNIGHT + quarters * HOUR / 4)
LOADS = st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 10**6)), max_size=24)


@given(st.lists(TIMES, min_size=2, max_size=2, unique=True), TIMES, TIMES, LOADS)
def test_the_figures_of_any_part_of_an_interval_are_those_of_its_hours(ends, since, until, loads):
    start, end = sorted(ends)
    hours = tuple(loads[: int(-(-end // HOUR) - start // HOUR)])
    interval = UsageInterval("team", "pod", "0", "A100", 0.5, start, end, hours)
    by_hour = total(figures for _, figures in hourly(interval, since, until))
    assert figures_of(interval, since, until) == pytest.approx(by_hour)


def test_what_was_stored_without_resources_and_labels_opens_whole_and_goes_on():
    def unpacked(fields, kind):
        return unpack(zlib.compress(msgspec.msgpack.encode(fields)), kind, "node1")

    series = ["team", "A100", [0], struct.pack("<8Q", 0, 0, 0, 0, 4000, 4000, 1000, 3000)]
    (own,) = unpacked({"series": [series]}, EarlierSeries).series
    assert (own.resource, own.between(0, 1)) == ("", (4000, 4000, 1000, 3000))

    interval = ["team", "a", "GPU-0", "A100", 1, MIDNIGHT, MIDNIGHT + 4, [[4000, 1000]], 0, "busy"]
    script, day = Script(), int(MIDNIGHT // DAY)
    script.meter = Meter({day: unpacked({"stints": [interval]}, UsageSegment)}, MIDNIGHT + 4)
    for now in (4, 6):
        sample(script.meter, now)
    script.days = script.meter.take_changed()
    assert script.seconds(by="resource") == {"a.b/gpu": (6, 3, 3, 0)}


@pytest.mark.parametrize(("is_still_there", "seconds"), [(False, 4), (True, 10)])
def test_an_ended_pod_that_a_stale_ledger_shows_again_counts_only_once_that_is_confirmed(
    is_still_there, seconds
):
    """A Redis that has lost the end of its file brings back the ledger of that time."""
    old, new = ("team", "old", "GPU-0"), ("team", "new", "GPU-1")
    meter, holding = Meter({}, None), Holding("A100", 1.0, MIDNIGHT, 1.0)
    meter.sample({old: holding}, MIDNIGHT)
    meter.sample({old: holding}, MIDNIGHT + 2)
    meter.sample({}, MIDNIGHT + 4)
    running = {new: holding._replace(since=MIDNIGHT + 5)}
    meter.sample(running | {old: holding}, MIDNIGHT + 8, may_be_stale=True)
    meter.sample(running | ({old: holding} if is_still_there else {}), MIDNIGHT + 10)
    (day,) = meter.take_changed().values()
    billed = {p: sum(i.end - i.start for i in day.intervals if i.pod == p) for p in ("old", "new")}
    assert billed == {"old": seconds, "new": 5}


@pytest.mark.parametrize("since", [{}, {"since": MIDNIGHT + 8, "is_dated": False}])
def test_a_meter_that_has_lost_its_memory_bills_no_old_pod_of_a_stale_ledger(since):
    meter, old = Meter({}, None), Holding("A100", 1.0, MIDNIGHT, 1.0)._replace(**since)
    meter.sample({}, MIDNIGHT + 6)
    meter.sample({("team", "old", "GPU-0"): old}, MIDNIGHT + 8, may_be_stale=True)
    meter.sample({}, MIDNIGHT + 10)
    assert [day.intervals for day in meter.take_changed().values()] == [()]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_meter_that_has_lost_its_memory_bills_nothing_from_before_its_first_sample(restarts):
    """The segment that it has forgotten has that time already."""
    holdings = {("team", "old", "GPU-0"): Holding("A100", 1.0, MIDNIGHT, 1.0)}
    meter = Meter({}, None)
    meter.sample(holdings, MIDNIGHT + 8, may_be_stale=True)
    if restarts:
        meter = Meter(meter.take_changed(), meter.sampled_at)
    meter.sample(holdings, MIDNIGHT + 10)
    (day,) = meter.take_changed().values()
    assert [(i.start - MIDNIGHT, i.end - MIDNIGHT) for i in day.intervals] == [(8, 10)]
