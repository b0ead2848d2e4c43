import asyncio

from hypothesis import given
from hypothesis import strategies as st

from benchmarks.server_load import MAX_STREAMS, SEARCH_TOLERANCE, search_capacity


@given(capacity=st.integers(0, MAX_STREAMS - 1), start=st.integers(1, MAX_STREAMS))
def test_search_brackets_the_capacity_within_the_tolerance(capacity, start):
    async def is_sustained(stream_count):
        return stream_count <= capacity

    passed, failed = asyncio.run(search_capacity(is_sustained, start, lambda: True))
    assert passed <= capacity < failed <= passed + max(1, SEARCH_TOLERANCE * passed)
