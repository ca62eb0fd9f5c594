import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxnmt.data.packing import BatchPacker
from jaxnmt.data.token_store import TokenSequences, TokenStore

LENGTHS = st.lists(st.tuples(st.integers(1, 200), st.integers(1, 200)), min_size=1, max_size=80)


def create_store(lengths):
    """Every token of pair i has the id i + 1, on both sides."""
    pair_ids = np.arange(1, len(lengths) + 1)
    return TokenStore(
        *(TokenSequences.from_lengths(pair_ids.repeat(side), side) for side in np.array(lengths).T)
    )


@given(lengths=LENGTHS, batch_tokens=st.integers(1, 3000), micro_batch_count=st.integers(1, 4))
def test_every_pair_is_packed_once_with_aligned_segments(lengths, batch_tokens, micro_batch_count):
    packed_pair_ids = []
    for batch in BatchPacker(0, batch_tokens, micro_batch_count).pack_all(create_store(lengths)):
        row_count, row_length = batch.source.ids.shape
        assert row_count % micro_batch_count == 0
        assert row_count * row_length <= batch_tokens * micro_batch_count or row_count == micro_batch_count
        for side in batch.sides:
            np.testing.assert_array_equal(side.ids == 0, side.segments == 0)
        for row in range(row_count):
            assert batch.source.segments[row].max() == batch.target.segments[row].max()
            for segment in range(1, batch.source.segments[row].max() + 1):
                pair_id = batch.source.ids[row, batch.source.segments[row] == segment][0]
                for side, length in zip(batch.sides, lengths[pair_id - 1], strict=True):
                    mask = side.segments[row] == segment
                    assert side.ids[row, mask].tolist() == [pair_id] * length
                    assert side.positions[row, mask].tolist() == list(range(length))
                packed_pair_ids.append(pair_id)
    assert sorted(packed_pair_ids) == list(range(1, len(lengths) + 1))


@given(
    lengths=LENGTHS,
    micro_batch_count=st.integers(1, 3),
    local_device_count=st.integers(1, 3),
    host_count=st.integers(1, 3),
)
def test_concatenated_host_batches_equal_the_single_device_batch(
    lengths, micro_batch_count, local_device_count, host_count
):
    def pack_micro_batches(*topology):
        return [
            batch.source.ids.reshape(micro_batch_count, -1, batch.source.ids.shape[1])
            for batch in BatchPacker(0, 600, micro_batch_count, *topology).pack_all(create_store(lengths))
        ]

    batches_by_host = [
        pack_micro_batches(local_device_count * host_count, host_count, host_index)
        for host_index in range(host_count)
    ]
    for expected, *host_batches in zip(pack_micro_batches(), *batches_by_host, strict=True):
        assert (
            len({host_batch.shape for host_batch in host_batches}) == 1
            and host_batches[0].shape[1] % local_device_count == 0
        )
        concatenated = np.concatenate(host_batches, 1)
        np.testing.assert_array_equal(concatenated[:, : expected.shape[1]], expected)
        assert not concatenated[:, expected.shape[1] :].any()


def test_lengths_1_to_100_need_two_shapes():
    lengths = [(length, 101 - length) for length in range(1, 101)] * 3 + [
        (length, length) for length in range(1, 101)
    ] * 3
    batches = BatchPacker(0, 1024).pack_all(create_store(lengths))
    assert {side.ids.shape for batch in batches for side in batch.sides} == {(16, 64), (8, 128)}
