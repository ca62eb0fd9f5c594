"""Records calls of Torch modules as a kernel program, much as a CUDA graph records kernel launches.

The model runs once on an Operand instead of a tensor. Through `__torch_function__`, each operation appends
an instruction, so the layers' wiring is not written a second time.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchnmt.ops.cpu.instructions import INSTRUCTION, NO_OPERAND, ROW, Opcode, pad_width
from torchnmt.ops.cpu.interpreter import Memory, run_program
from torchnmt.ops.cpu.jit import LANES
from torchnmt.ops.cpu.matmul import DATA_TYPES, PanelMatrix

_OPERAND_FIELDS = "source", "other", "target", "scratch"
_NO_TABLE = np.empty((0, 0, 0, 0), np.uint8)


class Program(NamedTuple):
    instructions: np.ndarray  # of INSTRUCTION
    workspace_width: int
    constants: list[Tensor]  # Keeps the tensors alive whose addresses the instructions hold.

    def allocate_memory(
        self, row_count: int, scratch_size: int = 0, tables: tuple[Tensor, ...] = ()
    ) -> Memory:
        """`tables` are the self-attention and the cross-attention table, if there is attention."""
        size = row_count * self.workspace_width
        buffer = np.empty(size + scratch_size + 16, np.float32)
        aligned = buffer[-buffer.ctypes.data % 64 // 4 :]  # to a cache line
        self_kv, cross_kv = [table.numpy()[:, 0].view(np.uint8) for table in tables] or [_NO_TABLE] * 2
        workspace = aligned[:size].reshape(row_count, self.workspace_width)
        itemsize = tables[0].element_size() if tables else 4
        return Memory(workspace, np.empty(row_count, ROW), aligned[size:], self_kv, cross_kv, itemsize)


@dataclasses.dataclass(frozen=True)
class Operand:
    """Stands for a tensor [rows, width] while a program is recorded."""

    recorder: "Recorder"
    buffer: int
    start: int  # the first column, within the buffer
    width: int

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operand = next(argument for argument in args if isinstance(argument, Operand))
        return operand.recorder.handlers[function](*args, **(kwargs or {}))

    def size(self, dim: int) -> int:
        return self.width

    def contiguous(self) -> "Operand":
        return self

    def tensor_split(self, indices: list[int], dim: int) -> list["Operand"]:
        ranges = zip([0, *indices], [*indices, self.width], strict=True)
        return [Operand(self.recorder, self.buffer, self.start + start, end - start) for start, end in ranges]

    def chunk(self, count: int, dim: int) -> list["Operand"]:
        return self.tensor_split([self.width * index // count for index in range(1, count)], dim)

    def __add__(self, output: "Operand") -> "Operand":
        return self.recorder.add_residual(self, output)

    def __mul__(self, factor: "Operand | float") -> "Operand":
        if isinstance(factor, Operand):
            return self.recorder.emit(Opcode.MULTIPLY, self, other=factor)
        return self if factor == 1 else self.recorder.emit(Opcode.MULTIPLY, self, scalar=factor)


class Recorder:
    """Its methods append instructions, and return their outputs. `handlers` has them by Torch function."""

    def __init__(self) -> None:
        self._instructions: list[dict[str, Any]] = []
        self._buffer_widths: list[int] = []
        self._constants: list[Tensor] = []
        gelu_opcodes = {"none": Opcode.GELU, "tanh": Opcode.GELU_TANH}
        self.handlers: dict[Any, Callable[..., Any]] = {
            project_panels: self.apply_linear,
            torch.layer_norm: lambda x, shape, *arguments: self.apply_norm(Opcode.LAYER_NORM, x, *arguments),
            torch.rms_norm: lambda x, shape, gain, epsilon: self.apply_norm(
                Opcode.RMS_NORM, x, gain, None, epsilon
            ),
            F.relu: self.apply_relu,
            F.gelu: lambda x, approximate: self.emit(gelu_opcodes[approximate], x),
            F.silu: lambda x, inplace: self.emit(Opcode.SWISH, x),
            F.dropout: lambda x, **options: x,
        }

    def create_operand(self, width: int) -> Operand:
        self._buffer_widths.append(pad_width(width + LANES))  # A vector may start at the last column.
        return Operand(self, len(self._buffer_widths) - 1, 0, width)

    def emit(self, opcode: Opcode, source: Operand, target: Operand | None = None, **fields: Any) -> Operand:
        """Append an instruction. The default `target` is a new operand as wide as `source`."""
        target = target or self.create_operand(source.width)
        fields |= {"opcode": opcode, "source": source, "target": target, "width": source.width}
        for name, value in fields.items():
            if isinstance(value, Tensor):
                self._constants.append(value.contiguous())
                fields[name] = self._constants[-1].data_ptr()
        self._instructions.append({name: value for name, value in fields.items() if value is not None})
        return target

    def _get_projection(self, output: Operand) -> dict[str, Any] | None:
        """The last instruction, if it is a projection whose target is `output`, with no residual yet."""
        for last in self._instructions[-1:]:
            if last["opcode"] == Opcode.LINEAR and last["target"] == output and "other" not in last:
                return last
        return None

    def apply_relu(self, x: Operand, inplace: bool) -> Operand:
        if inplace and (projection := self._get_projection(x)):
            projection["scalar"] = 0.0
            return x
        return self.emit(Opcode.RELU, x)

    def add_residual(self, x: Operand, output: Operand) -> Operand:
        """Fuse the addition with the projection that has just computed `output`, which it overwrites."""
        if not (projection := self._get_projection(output)):
            raise NotImplementedError("the kernels add a residual only to the output of a projection")
        projection["other"] = x
        return output

    def embed(
        self, opcode: Opcode, x: Operand, values: Tensor, scales: Tensor | None, factor: float
    ) -> Operand:
        data_type = DATA_TYPES[values.dtype]
        return self.emit(opcode, x, x, weights=values, metadata=scales, data_type=data_type, scalar=factor)

    def apply_norm(
        self, opcode: Opcode, x: Operand, gain: Tensor, bias: Tensor | None, epsilon: float
    ) -> Operand:
        padded = F.pad(torch.stack([gain, torch.zeros_like(gain) if bias is None else bias]), [0, LANES])
        return self.emit(opcode, x, weights=padded[0], metadata=padded[1], scalar=epsilon)

    def apply_linear(self, x: Operand, matrix: PanelMatrix, output_width: int | None = None) -> Operand:
        return self.emit(
            Opcode.LINEAR,
            x,
            self.create_operand(output_width or matrix.out_features),
            scratch=self.create_operand(matrix.scratch_width),
            size=matrix.out_features,
            data_type=matrix.data_type,
            weights=matrix.panels,
            metadata=matrix.metadata,
            scalar=-np.inf,
        )

    def finish(self) -> Program:
        """Assign each buffer its columns. Those of a buffer that is no longer read are reused."""
        last_uses = {
            fields[name].buffer: index
            for index, fields in enumerate(self._instructions)
            for name in _OPERAND_FIELDS
            if name in fields
        }
        instructions = np.zeros(len(self._instructions), INSTRUCTION)
        first_columns: dict[int, int] = {}
        free_columns = collections.defaultdict[int, list[int]](list)  # by the buffer's width
        workspace_width = 0
        for index, fields in enumerate(self._instructions):
            operands = {name: fields[name] for name in _OPERAND_FIELDS if name in fields}
            buffers = {operand.buffer: self._buffer_widths[operand.buffer] for operand in operands.values()}
            for buffer, width in buffers.items():
                if buffer in first_columns:
                    continue
                if free_columns[width]:
                    first_columns[buffer] = free_columns[width].pop()
                else:
                    first_columns[buffer] = workspace_width
                    workspace_width += width
            columns = {
                name: first_columns[operand.buffer] + operand.start for name, operand in operands.items()
            }
            for name, value in (dict.fromkeys(_OPERAND_FIELDS, NO_OPERAND) | fields | columns).items():
                instructions[name][index] = value
            for buffer, width in buffers.items():
                if last_uses[buffer] == index:
                    free_columns[width].append(first_columns[buffer])
        # An odd number of cache lines in a row spreads a column over all sets of the cache.
        return Program(instructions, workspace_width + 16, self._constants)


def run_on_tensor(program: Program, x: Tensor) -> Tensor:
    """Run a program without attention on `x` [..., width], and return its last instruction's target."""
    first, last = program.instructions[0], program.instructions[-1]
    row_count = x.numel() // x.size(-1)
    memory = program.allocate_memory(row_count)
    workspace = torch.from_numpy(memory.workspace)
    workspace.narrow(1, first["source"], first["width"]).copy_(x.reshape(row_count, -1))
    run_program(program.instructions, memory, row_count)
    return workspace.narrow(1, last["target"], last["size"] or last["width"]).unflatten(0, x.shape[:-1])


@torch.overrides.wrap_torch_function(lambda x, matrix: (x,))
def project_panels(x: Tensor, matrix: PanelMatrix) -> Tensor:
    """Project `x` [..., in_features] to [..., out_features]."""
    recorder = Recorder()
    recorder.apply_linear(recorder.create_operand(matrix.in_features), matrix)
    return run_on_tensor(recorder.finish(), x)
