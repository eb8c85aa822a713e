from dataclasses import replace

import pytest

from common.model.allocation import AllocateCall
from common.model.pods import ApiPod, Grant, ListedPod, Listing, PodName
from services.reclaimer.ledger.evidence import KubeletSnapshot
from services.reclaimer.ledger.holds import confirmed, shown_since
from services.reclaimer.ledger.reconcile import Holding, Scope, Source, busy_devices, reconcile
from tests.support.ledger import Ledger
from tests.support.records import NOW

POD = PodName("default", "a")
GRANT = Grant("main", "r", frozenset({"GPU-0"}))
SCOPE = Scope(frozenset({"r"}))
RUNNING = KubeletSnapshot(
    now=0,
    node="node1",
    calls=(),
    checkpoint={"u1": (GRANT,)},
    listing=Listing("k1", {POD: ListedPod(frozenset({"main"}), (GRANT,))}),
    folders=frozenset({"u1"}),
    log_names={},
    api_pods={},
)
EMPTY = replace(RUNNING, listing=Listing("k1", {}))


def after(*snapshots, scope=SCOPE):
    ledger = Ledger()
    for snapshot in snapshots:
        ledger = ledger.after(snapshot, scope)
    return ledger


def only(ledger):
    (allocation,) = ledger.allocations.values()
    return allocation


def test_with_no_other_source_the_units_tell_the_pods_uid():
    assert only(after(RUNNING)).pod_uid == "u1"


def test_another_plugins_devices_are_not_ours():
    assert after(RUNNING, scope=Scope(frozenset({"other"}))).allocations == {}


def test_states():
    deleting = replace(RUNNING, api_pods={"u1": ApiPod(POD, terminating=True)})
    assert only(after(RUNNING)).state == "active"
    assert only(after(deleting)).state == "terminating"
    assert only(after(RUNNING, scope=replace(SCOPE, serving=frozenset()))).state == "device-lost"


def test_a_forced_delete_frees_nothing_that_the_kubelet_still_lists():
    deleted = {"u1": ApiPod(POD, deleted=True)}
    assert after(RUNNING, replace(RUNNING, api_pods=deleted)).allocations
    assert not after(RUNNING, replace(EMPTY, api_pods=deleted)).allocations


FORCED = replace(EMPTY, now=1, api_pods={"u1": ApiPod(POD, deleted=True)})


def test_a_device_stays_busy_until_the_container_of_a_forced_delete_has_had_time_to_end():
    forgotten = replace(FORCED, checkpoint={})
    assert after(RUNNING, forgotten, replace(forgotten, now=3.9)).busy_devices() == {"GPU-0"}
    assert after(RUNNING, FORCED, replace(FORCED, now=4)).busy_devices() == set()
    assert after(RUNNING, FORCED, replace(FORCED, folders=frozenset())).busy_devices() == set()
    assert after(FORCED).busy_devices() == {"GPU-0"}, "although it never was in the ledger"
    ended = replace(FORCED, api_pods={"u1": ApiPod(POD, finished=True, deleted=True)})
    assert after(RUNNING, ended).busy_devices() == set()


def test_only_a_kubelet_that_has_its_pods_ends_the_container_of_a_forced_delete():
    def busy(*later):
        away = replace(FORCED, now=10, listing=None)
        steps = (replace(FORCED, now=now, listing=Listing("k2", pods)) for now, pods in later)
        return after(RUNNING, FORCED, away, *steps).busy_devices() == {"GPU-0"}

    some = {PodName("default", "b"): ListedPod(frozenset(), ())}
    assert busy()
    assert busy((11, {}), (20, some), (22.9, some))
    assert not busy((11, {}), (20, some), (23, some))
    assert busy((11, {}), (40.9, {}))
    assert not busy((11, {}), (41, {})), "a folder with a stuck volume stays for ever"


def test_only_the_kubelet_that_listed_a_pod_can_free_it_by_staying_empty():
    assert after(RUNNING, EMPTY, replace(EMPTY, now=4)).allocations
    assert not after(RUNNING, EMPTY, replace(EMPTY, now=6)).allocations
    restarted = replace(EMPTY, listing=Listing("k2", {}))
    assert after(RUNNING, restarted, replace(restarted, now=3600)).allocations


def test_a_slow_answer_does_not_count_as_time_for_the_kubelet_to_settle():
    other = Listing("k2", {PodName("default", "b"): ListedPod(frozenset(), ())})
    for snapshot in (EMPTY, replace(EMPTY, listing=other)):
        slow = replace(snapshot, took=10)
        assert after(RUNNING, slow, replace(snapshot, now=10)).allocations
        assert not after(RUNNING, slow, replace(snapshot, now=15)).allocations


def test_a_name_used_again_gets_a_new_uid_and_time():
    later = NOW.replace(hour=5)
    again = replace(
        RUNNING, checkpoint={"u2": (GRANT,)}, calls=(AllocateCall("r", ("GPU-0",), later),)
    )
    allocation = only(after(RUNNING, again))
    assert (allocation.pod_uid, allocation.since) == ("u2", later)


@pytest.mark.parametrize(("listed_at", "hour"), [(0.5, 5), (4, NOW.hour)])
def test_a_call_that_brought_no_pod_does_not_date_a_later_one(listed_at, hour):
    call = AllocateCall("r", ("GPU-0",), NOW.replace(hour=5))
    called = replace(EMPTY, checkpoint={}, calls=(call,))
    assert only(after(called, replace(RUNNING, now=listed_at))).since.hour == hour


def test_an_allocate_call_is_in_use_until_the_kubelet_has_had_time_to_show_it():
    called = replace(EMPTY, checkpoint={}, calls=(AllocateCall("r", ("GPU-3",), NOW),))
    later = replace(EMPTY, checkpoint={}, now=60)
    assert after(called, replace(later, listing=None)).busy_devices() == {"GPU-3"}
    assert after(called, later).busy_devices() == set()


@pytest.mark.parametrize(("made", "busy_until"), [(40, 101), (99, 104), (900, 105), (None, 105)])
def test_a_new_reclaimer_does_not_wait_anew_for_each_old_call(made, busy_until):
    call = AllocateCall("r", ("GPU-3",), NOW, made)  # 900 is of an earlier boot
    idle = replace(EMPTY, checkpoint={})
    first = replace(idle, now=100, calls=(call,))
    assert after(first, replace(idle, now=busy_until - 0.1)).busy_devices() == {"GPU-3"}
    assert after(first, replace(idle, now=busy_until)).busy_devices() == set()


def test_a_hold_is_confirmed_once_the_kubelet_has_shown_it_for_a_while():
    sent = {"hold": ("GPU-0",)}
    assert shown_since({}, sent, {"GPU-0"}, 1) == {}
    shown = shown_since({}, sent, {"GPU-1"}, 1)
    assert (confirmed(shown, 1.1), confirmed(shown, 1.5)) == ((), ("hold",))
    blind = shown_since({}, sent, None, 1)
    assert (confirmed(blind, 1.5), confirmed(blind, 4)) == ((), ("hold",))


def test_the_kubelet_may_be_asked_less_only_while_the_api_shows_every_holder_running():
    def is_settled(*snapshots):
        return after(*snapshots).is_settled(snapshots[-1])

    known = replace(RUNNING, api_pods={"u1": ApiPod(POD)})
    assert is_settled(known)
    assert is_settled(replace(EMPTY, checkpoint={}))
    assert not is_settled(RUNNING)
    for change in ("pending", "terminating", "finished", "deleted"):
        assert not is_settled(replace(RUNNING, api_pods={"u1": ApiPod(POD, **{change: True})}))
    assert not is_settled(known, replace(known, listing=None))
    assert not is_settled(known, replace(known, listing=Listing("k2", {})))
    assert not is_settled(replace(known, calls=(AllocateCall("r", ("GPU-3",), NOW),)))


def test_the_ledger_is_the_union_of_its_sources():
    first, earlier = after(RUNNING).source, NOW.replace(year=2000)
    holding = Holding(PodName("default", "b"), "u2", Grant("c", "s", frozenset({"GPU-1"})), False)
    second = Source([holding], {"GPU-1": earlier}, frozenset({"GPU-2"}))
    both = reconcile({}, [first, second], {}, SCOPE, NOW)
    assert {a.pod_uid: a.since for a in both.values()} == {"u1": NOW, "u2": earlier}
    assert busy_devices(both, [first, second]) == {"GPU-0", "GPU-1", "GPU-2"}
    assert list(reconcile(both, [first, Source()], {}, SCOPE, NOW)) == ["default/a/main/GPU-0"]
