"""The two kinds of batch that a worker runs: a search that admits sentences as it goes, and a single call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nmtcore.inference.engine import pad_sequences
from nmtcore.inference.jobs import Job, JobItem, SearchJob
from torchnmt.runtime.inference_module import InferenceModule, resolve_options
from torchnmt.runtime.kernel_module import KernelModule


class BatchLimits(NamedTuple):
    rows: int  # sentences * beams
    cached_tokens: int  # source tokens * (beams + 1), an estimate of the KV cache's entries


KERNEL_LIMITS = BatchLimits(96, 4096)  # The kernels need few rows for their full speed.
CPU_LIMITS = BatchLimits(320, 12_288)
GPU_LIMITS = BatchLimits(4096, 131_072)


def get_batch_limits(module: InferenceModule) -> BatchLimits:
    if isinstance(module, KernelModule):
        return KERNEL_LIMITS
    return CPU_LIMITS if module.never_generated.is_cpu else GPU_LIMITS


class Task(NamedTuple):
    """One item of a call to the scheduler."""

    submission: Any
    item_index: int
    item: JobItem
    length: int


class StaticBatch:
    """Items that one padded call of their job computes: scoring, alignment, or a TorchScript program."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._max_length = 0
        self.tasks: dict[int, Task] = {}

    def is_worth_filling(self, waiting_count: int) -> bool:
        return True

    def try_add(self, task: Task) -> bool:
        max_length = max(self._max_length, task.length)
        if self.tasks and len(self.tasks) >= self._job.engine.batch_size(max_length, self._job.rows_per_item):
            return False
        self._max_length = max_length
        self.tasks[len(self.tasks)] = task
        return True

    def cancel(self, slots: Sequence[int]) -> None:
        for slot in slots:
            del self.tasks[slot]

    def step(self) -> list[tuple[Task, Any]]:
        tasks, self.tasks = list(self.tasks.values()), {}
        return list(zip(tasks, self._job([task.item for task in tasks]), strict=True))


class ContinuousBatch:
    """A search in which a finished sentence returns at once, and leaves its slot to a waiting one."""

    def __init__(self, job: SearchJob, module: InferenceModule) -> None:
        limits = get_batch_limits(module)
        self._job, self._module = job, module
        self._options = resolve_options(job.options)
        self._device = module.never_generated.device
        self._slot_count = max(1, limits.rows // job.rows_per_item)
        self._free_slots = list(reversed(range(self._slot_count)))
        self._free_token_count = limits.cached_tokens // (job.rows_per_item + 1)
        self._new_slots: list[int] = []  # The next step starts their tasks.
        self._state = module.init_state(self._slot_count, self._options.beam_size)
        self.tasks: dict[int, Task] = {}  # by slot

    def is_worth_filling(self, waiting_count: int) -> bool:
        """An admission has a fixed cost, so wait until it can take several sentences, or all that wait."""
        return len(self._free_slots) >= min(waiting_count, self._slot_count // 8)

    def try_add(self, task: Task) -> bool:
        # The last task may exceed the limit on tokens. Otherwise short tasks could starve a long one.
        if not self._free_slots or self._free_token_count <= 0:
            return False
        self._new_slots.append(self._free_slots.pop())
        self._free_token_count -= task.length
        self.tasks[self._new_slots[-1]] = task
        return True

    def _remove(self, slots: Sequence[int]) -> list[Task]:
        tasks = [self.tasks.pop(slot) for slot in slots]
        self._free_slots += slots
        self._free_token_count += sum(task.length for task in tasks)
        return tasks

    def cancel(self, slots: Sequence[int]) -> None:
        self._remove(slots)
        self._new_slots = [slot for slot in self._new_slots if slot in self.tasks]
        self._state.cancel(torch.tensor(slots, device=self._device))

    def _admit(self, slots: list[int]) -> None:
        items = [self.tasks[slot].item for slot in slots]
        source_ids = torch.from_numpy(pad_sequences([item.source for item in items], self._job.pad_id))
        terms = self._job.pad_terms(items)
        self._module.admit(
            self._state,
            torch.tensor(slots, device=self._device),
            source_ids.to(self._device),
            self._options,
            None if terms is None else torch.from_numpy(terms).to(self._device),
        )

    def step(self) -> list[tuple[Task, Any]]:
        """Start the tasks that were added, decode, and return the finished tasks with their results."""
        state = self._state
        if self._new_slots:
            self._admit(self._new_slots)
            self._new_slots = []
        if state.row_count:
            self._module.step(state, self._options)
        if state.active_count == len(self.tasks):
            return []
        positions = state.positions.tolist()
        slots = [slot for slot in self.tasks if not positions[slot]]
        # On a CPU these arrays are views, and NumPy's indexing keeps the GIL, unlike Torch's.
        ids, scores = (
            tensor.numpy(force=True)[slots, : self._options.n_best]
            for tensor in (state.finished_ids, state.finished_scores)
        )
        return list(zip(self._remove(slots), self._job.collect_hypotheses(ids, scores), strict=True))


type Batch = StaticBatch | ContinuousBatch


def create_batch(job: Job) -> Batch:
    """Only our own modules can be stepped. A TorchScript program or another engine runs whole batches."""
    module = getattr(job.engine, "module", None)
    if isinstance(job, SearchJob) and isinstance(module, InferenceModule):
        return ContinuousBatch(job, module)
    return StaticBatch(job)
