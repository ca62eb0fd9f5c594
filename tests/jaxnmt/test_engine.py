import types

from hypothesis import given
from hypothesis import strategies as st

from jaxnmt.engine import batch_by_length


@given(lengths=st.lists(st.integers(1, 5000), max_size=200))
def test_translation_batches_are_sorted_and_within_the_budget(lengths):
    engine = types.SimpleNamespace(batch_size=lambda length, beams: 2048 // length)
    batches = batch_by_length(engine, lengths, beams=1)
    order = [index for batch in batches for index in batch]
    assert sorted(order) == list(range(len(lengths)))
    assert [lengths[index] for index in order] == sorted(lengths, reverse=True)
    assert all(len(batch) == 1 or len(batch) * lengths[batch[0]] <= 2048 for batch in batches)
