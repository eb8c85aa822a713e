"""Nearly every other test rests on these waits."""

import pytest

from tests.support.waiting import wait_for, wait_until_equal


def test_a_record_that_comes_late_is_waited_for():
    statuses = iter([{}, {"services": {}}, {"services": {"mps": []}}, {"services": {"mps": [7]}}])
    wait_until_equal(lambda: next(statuses)["services"]["mps"][0], 7)


def test_a_record_that_never_comes_fails_and_is_named():
    with pytest.raises(AssertionError, match=r"KeyError\('mps'\)"):
        wait_until_equal(lambda: {}["mps"], 7, seconds=0)


def test_a_wrong_value_fails():
    with pytest.raises(AssertionError, match="still different"):
        wait_until_equal(lambda: 6, 7, seconds=0)


def test_a_broken_probe_is_not_tried_again():
    with pytest.raises(TypeError):
        wait_for("nothing", lambda: None + 1)
