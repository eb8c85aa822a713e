import pytest

from common.hardware.backend import Card
from common.model.device import Epoch
from common.model.health import Fault, Trouble
from services.prober.driver import Sighting
from services.prober.survey import MISSING, Survey, carry_over, unidentified, update
from tests.support.records import EPOCH, NOW, gpu, instance

XID = Fault("GPU-0", True, Trouble("XID 48", "reset"))
RESET = Trouble("the driver asks for a reset", "reset")
HUNG = Trouble("a call hangs", "reset")


def card(index, recovery="not needed"):
    devices = (gpu(index, partitioned=True), instance(index, 0))
    return Card(devices, {device.id: () for device in devices}, {}, recovery)


def sighting(*answers, faults=(), recovered=()):
    return Sighting("580", None, dict(enumerate(answers)), {}, faults, frozenset(recovered))


def after(*sightings):
    survey = update(Survey(EPOCH), sighting(card(0), card(1)), NOW)
    for seen in sightings:
        survey = update(survey, seen, NOW)
    return survey


def reasons(survey):
    return {id: health.reason for id, health in survey.health().items() if not health.serves}


FAULT = sighting(card(0), card(1), faults=(XID,))


def test_a_fault_reaches_the_gpu_and_its_instances_only():
    assert reasons(after(FAULT)) == {"GPU-0": "XID 48", "MIG-0-0": "XID 48"}


@pytest.mark.parametrize("between", [card(0), card(0, "unknown"), HUNG, None])
def test_a_driver_that_never_asked_for_a_reset_clears_no_fault(between):
    assert "GPU-0" in reasons(after(FAULT, sighting(between, card(1)), sighting(card(0), card(1))))


def test_a_fault_ends_when_the_driver_stops_asking_for_a_reset():
    asked = sighting(card(0, RESET), card(1))
    assert reasons(after(FAULT, asked))["GPU-0"] == "XID 48"
    assert reasons(after(FAULT, asked, sighting(card(0), card(1)))) == {}
    assert reasons(after(FAULT, sighting(card(0), card(1), recovered=["GPU-0"]))) == {}


def test_a_gpu_that_leaves_the_drivers_list_stays_with_a_reason():
    assert reasons(after(sighting(card(0))))["GPU-1"] == MISSING.reason


def test_an_answer_that_is_not_yet_due_changes_nothing():
    assert after(sighting(card(0), None)) == after()


def test_a_gpu_that_never_answered_is_told_of():
    seen = sighting(card(0), card(1), HUNG)
    assert unidentified(after(seen), seen) == {2: HUNG}


def test_what_outlives_a_restart_a_driver_reload_and_a_reboot():
    faulty = after(FAULT)
    assert carry_over(faulty, EPOCH, NOW) == faulty
    reloaded = carry_over(faulty, Epoch(EPOCH.boot, "load-2"), NOW)
    assert reasons(reloaded).keys() == reloaded.devices().keys() == {"GPU-0", "GPU-1"}
    assert reasons(update(reloaded, sighting(card(0), card(1)), NOW)) == {}
    assert carry_over(faulty, Epoch("boot-2", "load-1"), NOW).cards == {}
