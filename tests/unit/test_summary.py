import pytest

from common.model.pools import Applied
from common.model.status import NODE_SERVICES, ServiceReport
from common.store import keys
from common.store.node import View
from services.reporter.summary import INPUT_KEYS, summarise


@pytest.mark.parametrize("settling", [True, False])
def test_a_node_with_nothing_on_offer_is_ready_only_if_nothing_is_to_come(settling):
    reports = keys.SERVICES.holding(dict.fromkeys(NODE_SERVICES, ServiceReport(1, 100.0)))
    applied = keys.APPLIED.holding(Applied(left_out={"GPU-0": "why"}, settling=settling))
    status = summarise(View(dict.fromkeys(INPUT_KEYS) | dict([reports, applied])), 100.0, "")
    assert (status.ready, status.withheld) == (not settling, {"GPU-0": "why"})
