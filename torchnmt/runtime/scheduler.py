"""The scheduler that Python calls, the command line and the server share.

Each worker thread has its own batches, one for each job. Between two steps it admits waiting items, taking
them from the callers in turn. Jobs get equal shares of a worker's time, however much their steps cost.
"""

import atexit
import collections
import contextlib
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any

import torch

from nmtcore.inference.jobs import Job, JobItem
from torchnmt.runtime.batches import Batch, Task, create_batch

POLL_SECONDS = 0.5  # between a caller's progress reports, and its checks for cancellation
BACKGROUND_NICENESS = 10  # A background worker gets a tenth of a core that a foreground worker also needs.


@dataclasses.dataclass(eq=False)
class _Submission:
    """One call of `Scheduler.run`."""

    results: list[Any]
    on_batch: Callable[[int], object] | None
    waiting: list[Task] = dataclasses.field(default_factory=list)  # longest last
    finished_count: int = 0
    error: BaseException | None = None
    is_done: threading.Event = dataclasses.field(default_factory=threading.Event)


@dataclasses.dataclass(eq=False)
class _JobQueue:
    job: Job
    submissions: collections.deque[_Submission]  # those that have waiting tasks, next in turn first
    waiting_count: int = 0
    running_count: int = 0


@dataclasses.dataclass
class _Worker:
    batches: dict[_JobQueue, Batch] = dataclasses.field(default_factory=dict)
    used_seconds: dict[_JobQueue, float] = dataclasses.field(default_factory=dict)


class Scheduler:
    """Runs jobs on `worker_count` threads. Each runs Torch single-threaded, which is faster for decoding."""

    def __init__(self, worker_count: int, is_background: bool = False) -> None:
        self._condition = threading.Condition()
        self._queues: dict[Job, _JobQueue] = {}
        self._is_closed = False
        self._process_id = os.getpid()
        caller_thread_count = torch.get_num_threads()
        started = threading.Barrier(worker_count + 1)
        self._threads = [
            threading.Thread(target=self._work, args=(started, is_background), name="torchnmt", daemon=True)
            for _ in range(worker_count)
        ]
        for thread in self._threads:
            thread.start()
        started.wait()
        torch.set_num_threads(caller_thread_count)  # The workers also changed the default for new threads.
        atexit.register(self.close)  # The interpreter would abort on a thread that is still inside Torch.

    def run(
        self,
        job: Job,
        items: Sequence[JobItem],
        on_progress: Callable[[int], object] | None = None,
        is_cancelled: Callable[[], bool] | None = None,
        on_batch: Callable[[int], object] | None = None,
    ) -> list[Any]:
        """The job's result for each item, in order. Any number of threads may call this at once.

        Args:
            job: What to compute.
            items: The inputs.
            on_progress: Receives counts of newly finished items, in the calling thread.
            is_cancelled: Polled while the items run. If it returns True, CancelledError is raised.
            on_batch: Receives the size of a batch that has admitted items, in a worker thread.
        """
        if not items:
            return []
        submission = _Submission([None] * len(items), on_batch)
        tasks = [Task(submission, index, item, job.get_length(item)) for index, item in enumerate(items)]
        submission.waiting = sorted(tasks, key=lambda task: task.length)
        with self._condition:
            queue = self._queues.setdefault(job, _JobQueue(job, collections.deque()))
            queue.submissions.append(submission)
            queue.waiting_count += len(items)
            self._condition.notify(len(items))
        reported_count = 0
        try:
            while reported_count < len(items):
                submission.is_done.wait(POLL_SECONDS)
                if submission.error:
                    raise submission.error
                if self._is_closed:
                    raise RuntimeError("the scheduler is closed, because the interpreter is exiting")
                finished_count = submission.finished_count
                if finished_count < len(items) and is_cancelled and is_cancelled():
                    raise CancelledError
                if on_progress and finished_count > reported_count:
                    on_progress(finished_count - reported_count)
                reported_count = finished_count
        except BaseException as error:  # KeyboardInterrupt too
            with self._condition:
                self._fail(queue, submission, error)
            raise
        return submission.results

    def close(self) -> None:
        """Stop the workers after their current steps."""
        if os.getpid() != self._process_id:
            return
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for thread in self._threads:
            thread.join()

    def _fail(self, queue: _JobQueue, submission: _Submission, error: BaseException) -> None:
        """Drop the waiting tasks of `submission`. Each worker drops the running ones before its next step."""
        submission.error = submission.error or error
        if submission.waiting:
            queue.submissions.remove(submission)
            queue.waiting_count -= len(submission.waiting)
            submission.waiting.clear()
            self._discard_if_empty(queue)
        submission.is_done.set()

    def _discard_if_empty(self, queue: _JobQueue) -> None:
        if not queue.waiting_count and not queue.running_count and self._queues.get(queue.job) is queue:
            del self._queues[queue.job]

    def _work(self, started: threading.Barrier, is_background: bool) -> None:
        torch.get_num_threads()  # A thread's first Torch call resets its thread count, so make that first.
        torch.set_num_threads(1)
        if is_background and sys.platform == "linux":  # Only Linux has a niceness for each thread.
            with contextlib.suppress(OSError):
                os.nice(BACKGROUND_NICENESS)
        started.wait()
        worker = _Worker()
        with torch.inference_mode():
            while not self._is_closed:
                self._run_step(worker)

    def _select_queue(self, worker: _Worker) -> _JobQueue | None:
        """The runnable job that has used the least of this worker's time. A new job starts level with it."""
        runnable = [
            queue for queue in self._queues.values() if queue.waiting_count or queue in worker.batches
        ]
        least_seconds = min(
            (worker.used_seconds[q] for q in runnable if q in worker.used_seconds), default=0.0
        )
        worker.used_seconds = {queue: worker.used_seconds.get(queue, least_seconds) for queue in runnable}
        return min(reversed(runnable), key=worker.used_seconds.__getitem__, default=None)

    def _admit(self, queue: _JobQueue, batch: Batch) -> Task | None:
        """Fill `batch` up to this worker's share of the job, and return the last task that it admitted."""
        share = -(-(queue.waiting_count + queue.running_count) // len(self._threads))
        task = None
        if batch.is_worth_filling(queue.waiting_count):
            while (
                queue.submissions
                and len(batch.tasks) < share
                and batch.try_add(queue.submissions[0].waiting[-1])
            ):
                submission = queue.submissions.popleft()
                task = submission.waiting.pop()
                queue.waiting_count -= 1
                queue.running_count += 1
                if submission.waiting:
                    queue.submissions.append(submission)
        return task

    def _run_step(self, worker: _Worker) -> None:
        with self._condition:
            if not (queue := self._select_queue(worker)):
                if not self._is_closed:
                    self._condition.wait()
                return
        start_time = time.perf_counter()
        batch = worker.batches.pop(queue, None)
        tasks: list[Task] = []  # those that this worker is responsible for
        try:
            batch = batch or create_batch(queue.job)
            with self._condition:
                admitted = self._admit(queue, batch)
            tasks = list(batch.tasks.values())
            if admitted and admitted.submission.on_batch:
                admitted.submission.on_batch(len(tasks))
            if cancelled := [slot for slot, task in batch.tasks.items() if task.submission.error]:
                batch.cancel(cancelled)
            finished = batch.step() if batch.tasks else []
        except Exception as error:  # Propagate it to the callers, and keep the worker running.
            with self._condition:
                for submission in {task.submission for task in tasks} or list(queue.submissions):
                    self._fail(queue, submission, error)
                queue.running_count -= len(tasks)
                self._discard_if_empty(queue)
            return
        worker.used_seconds[queue] += time.perf_counter() - start_time
        if batch.tasks:
            worker.batches[queue] = batch
        if len(batch.tasks) < len(tasks):
            with self._condition:
                queue.running_count -= len(tasks) - len(batch.tasks)
                self._discard_if_empty(queue)
                for task, result in finished:
                    task.submission.results[task.item_index] = result
                    task.submission.finished_count += 1
                    if task.submission.finished_count == len(task.submission.results):
                        task.submission.is_done.set()


_schedulers: dict[tuple[int, int, bool], Scheduler] = {}
_schedulers_lock = threading.Lock()


def get_scheduler(worker_count: int, is_background: bool = False) -> Scheduler:
    """The process's scheduler for these arguments. Threads do not survive a fork, so a child gets its own."""
    key = os.getpid(), worker_count, is_background
    with _schedulers_lock:
        if key not in _schedulers:
            _schedulers[key] = Scheduler(worker_count, is_background)
        return _schedulers[key]
