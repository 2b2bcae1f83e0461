"""The cursor, against a list of all the places that it should pass."""

from hypothesis import given, settings
from hypothesis import strategies as st

from dataprovider.plan.cursor import Cursor
from tests.support import draws


@settings(max_examples=draws(300))
@given(
    batch=st.integers(0, 3),
    length=st.integers(4, 7),
    later_length=st.integers(0, 5),
    limit=st.none() | st.integers(0, 20),
    at_most=st.integers(1, 9),
)
def test_spans_of_any_size_pass_every_batch_once(batch, length, later_length, limit, at_most):
    expected = [(2, number) for number in range(batch, length)]
    expected += [(epoch, number) for epoch in range(3, 30) for number in range(later_length)]
    cursor = Cursor(epoch=2, batch=batch, length=length, later_length=later_length, limit=limit)
    passed = []
    while cursor.wants_more and cursor.epoch < 30:
        count = cursor.wanted_in_epoch(at_most)
        passed += [(cursor.epoch, cursor.batch + offset) for offset in range(count)]
        cursor.advance(count)
    assert passed == expected[:limit]
