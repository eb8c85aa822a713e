import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import quantity

from common.kube.quantity import parse_quantity


@given(
    st.from_regex(r"[+-]?[0-9]{1,6}(\.[0-9]{1,3})?([numkMGTPE]|[KMGT]i|e-?[0-9])?", fullmatch=True)
)
def test_it_agrees_with_the_official_client(text):
    assert parse_quantity(text) == quantity.parse_quantity(text)


@pytest.mark.parametrize(
    "value", ["", ".", "k", "1ki", "NaN", "Infinity", "1e999", None, [1], True]
)
def test_other_values_are_refused(value):
    with pytest.raises(ValueError, match="no quantity"):
        parse_quantity(value)
