"""The format of a kernel program: an array of instructions that runs on the rows of a workspace.

The workspace is one float32 matrix with a row for each token. An operand is a range of its columns, so a
program holds no address but those of weights, and runs on any number of rows.
"""

import enum

import numpy as np

COLUMN_ALIGNMENT = 64  # An operand is padded to this, so that kernels may read and write whole vectors.


class Opcode(enum.IntEnum):
    EMBED_TOKENS = enum.auto()  # target = weights[token] * scalar
    ADD_POSITIONS = enum.auto()  # target += weights[position]
    LAYER_NORM = enum.auto()  # `weights` is the gain, `metadata` the bias, and `scalar` is epsilon
    RMS_NORM = enum.auto()
    LINEAR = enum.auto()  # target = max(source @ weights + bias, scalar) + other
    RELU = enum.auto()
    GELU = enum.auto()
    GELU_TANH = enum.auto()
    SWISH = enum.auto()
    MULTIPLY = enum.auto()  # target = source * (other, or else scalar)
    WRITE_KV = enum.auto()
    SELF_ATTENTION = enum.auto()  # `scalar` scales the scores, and `weights` is the position bias or 0
    CROSS_ATTENTION = enum.auto()


class DataType(enum.IntEnum):
    """32 bits hold 2 ** value elements."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2


NO_OPERAND = -1
INSTRUCTION = np.dtype(
    [
        ("opcode", np.int64),
        # The first columns of the operands, or NO_OPERAND.
        ("source", np.int64),
        ("other", np.int64),
        ("target", np.int64),
        ("scratch", np.int64),
        ("width", np.int64),  # of `source`; for an embedding, of `target`
        ("size", np.int64),  # a matrix's number of outputs, or the length of a position bias
        ("layer", np.int64),  # of the KV cache
        ("data_type", np.int64),  # of `weights`
        ("weights", np.int64),  # an address, or 0
        ("metadata", np.int64),  # the address of scales or biases, or 0
        ("scalar", np.float32),
    ],
    align=True,
)

# What a program knows of each row of the workspace.
ROW = np.dtype(
    [
        ("token", np.int64),
        ("position", np.int64),
        ("beam", np.int64),  # the index in [slots * beams]
        ("new_entry", np.int64),  # the entry that WRITE_KV writes
        # The address and length of the lists of entries that the row attends to.
        ("self_entries", np.int64),
        ("self_count", np.int64),
        ("cross_entries", np.int64),
        ("cross_count", np.int64),
        ("bias_offset", np.int64),  # of the first self-attention key, from the position bias's centre
    ]
)


def pad_width(width: int) -> int:
    return -(-width // COLUMN_ALIGNMENT) * COLUMN_ALIGNMENT
