"""Continuous batching: a result never depends on its neighbours, or on when it was admitted."""

import concurrent.futures
import functools
import random
import threading
import warnings

import pytest
import torch

from nmtcore.inference.jobs import JobItem, ScoreJob, SearchJob
from nmtcore.inference.search_options import SearchOptions
from tests.support.builders import (
    ARCHITECTURE_VARIANTS,
    EOS_ID,
    PAD_ID,
    create_random_ids,
    create_random_weights,
    create_small_config,
    remove_padding,
)
from tests.support.engines import create_reference_engine, create_runtime_engine
from tests.support.processes import wait_until
from torchnmt.runtime import batches, kernel_module
from torchnmt.runtime.batches import ContinuousBatch, Task
from torchnmt.runtime.inference_module import resolve_options
from torchnmt.runtime.scheduler import Scheduler
from torchnmt.search.constraints import ConstraintState, init_constraints

VOCABULARY_SIZE = 600
SEARCHES = {
    "default": SearchOptions(),
    "n_best": SearchOptions(beam=5, n_best=5, shortlist=False),
    "greedy": SearchOptions(beam=1),
    "sampling": SearchOptions(temperature=0.8, top_k=20),
    "terms": SearchOptions(beam=4),
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@functools.cache
def get_engine(variant="default", create_engine=create_runtime_engine, precision="int8", device="cpu"):
    options = {"width": 48, "output_bias": True, "shortlist": (EOS_ID, *range(5, VOCABULARY_SIZE, 2))}
    config = create_small_config(VOCABULARY_SIZE, **options | ARCHITECTURE_VARIANTS[variant])
    weights = create_random_weights(config)
    weights["embeddings.output_bias"][EOS_ID] = 1.5  # So that the translations differ in length.
    return create_engine(config, weights, precision, device)


def create_job(engine, search):
    options = SEARCHES[search].model_copy(update={"max_length_ratio": 1.0, "max_length_extra": 5})
    return SearchJob(engine, PAD_ID, options, has_terms=search == "terms")


def create_items(count, seed=0, max_length=40):
    rng = random.Random(seed)
    lengths = [rng.randint(1, max_length) for _ in range(count)]
    return [
        JobItem(source, [rng.choices(range(4, 50), k=rng.randint(1, 3)) for _ in range(rng.randint(1, 3))])
        for source in remove_padding(create_random_ids(lengths, VOCABULARY_SIZE, seed))
    ]


def run_with_random_admissions(job, items, monkeypatch):
    """Admit `items` at random steps into a small batch, and cancel a decoy now and then."""
    monkeypatch.setattr(kernel_module, "MULTIPLICATIONS_PER_CALL", 0)
    monkeypatch.setattr(
        batches, "get_batch_limits", lambda _: batches.BatchLimits(4 * job.rows_per_item, 10**6)
    )
    rng, batch, results = random.Random(0), ContinuousBatch(job, job.engine.module), {}
    waiting = [Task(None, index, item, 1) for index, item in enumerate(items)]
    while len(results) < len(items):
        while waiting and rng.random() < 0.4 and batch.try_add(waiting[-1]):
            waiting.pop()
        decoys = [slot for slot, task in batch.tasks.items() if task.item_index < 0]
        if rng.random() < 0.2:
            batch.cancel(decoys) if decoys else batch.try_add(Task(None, -1, rng.choice(items), 1))
        if batch.tasks:
            results |= {task.item_index: result for task, result in batch.step() if task.item_index >= 0}
    return [results[index] for index in range(len(items))]


def get_ids(results):
    return [[ids for ids, _ in n_best] for n_best in results]


@pytest.mark.parametrize(
    ("variant", "search"),
    [
        *(("default", search) for search in SEARCHES),
        *((variant, "n_best") for variant in [*ARCHITECTURE_VARIANTS][1:]),
    ],
)
@pytest.mark.parametrize(
    "create_engine", [create_runtime_engine, create_reference_engine], ids=["kernels", "torch"]
)
def test_int8_is_the_same_alone_in_a_batch_and_admitted_mid_flight(
    create_engine, variant, search, monkeypatch
):
    job, items = create_job(get_engine(variant, create_engine), search), create_items(9)
    alone = [job([item])[0] for item in items]
    is_bit_exact = isinstance(job.engine.module, kernel_module.KernelModule) and search != "sampling"
    for results in (
        job(items),
        job.engine.run(job, items),
        run_with_random_admissions(job, items, monkeypatch),
    ):
        assert get_ids(results) == get_ids(alone)
        assert results == alone or not is_bit_exact


def test_a_long_run_reuses_the_entries_of_finished_sentences(monkeypatch):
    tables = []
    init_state = get_engine().module.init_state
    monkeypatch.setattr(
        get_engine().module,
        "init_state",
        lambda *arguments: tables.append(init_state(*arguments)) or tables[-1],
    )
    run_with_random_admissions(create_job(get_engine(), "greedy"), create_items(200), monkeypatch)
    cache = tables[0].cache
    assert cache.cross_kv.entry_count <= 1 + 4 * 40
    assert cache.self_kv.entry_count <= 1 + 4 * 45 + 8 * 4 + 64


@pytest.fixture
def scheduler():
    scheduler = Scheduler(2)
    yield scheduler
    scheduler.close()


def test_concurrent_callers_with_different_jobs_get_their_own_results(scheduler):
    engine = get_engine()
    jobs = [
        create_job(engine, "default"),
        create_job(engine, "greedy"),
        create_job(get_engine("local"), "n_best"),
    ]
    calls = [(jobs[seed % 3], create_items(1 + seed % 7, seed)) for seed in range(60)]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda call: scheduler.run(*call), calls))
    assert results == [job(items) for job, items in calls]


def test_progress_adds_up_to_the_item_count(scheduler):
    counts = []
    scheduler.run(ScoreJob(get_engine(), PAD_ID), create_items(50), counts.append)
    assert sum(counts) == 50


def test_an_error_reaches_its_caller_and_the_workers_go_on(scheduler):
    job = create_job(get_engine(), "default")
    with pytest.raises((ValueError, IndexError)):
        scheduler.run(job, [*create_items(200), JobItem([VOCABULARY_SIZE, EOS_ID])])
    assert scheduler.run(job, create_items(3)) == job(create_items(3))


def test_a_short_call_passes_endless_ones_and_cancelling_stops_them(scheduler):
    config = create_small_config(max_positions=10**6, positions="relative", output_bias=True)
    weights = create_random_weights(config)
    weights["embeddings.output_bias"][EOS_ID] = -1e4
    engine, items = create_runtime_engine(config, weights), [JobItem([5, EOS_ID])] * 4
    endless, short = (
        SearchJob(engine, PAD_ID, SearchOptions(max_length_extra=count)) for count in (100_000, 1)
    )
    is_cancelled, batch_sizes = threading.Event(), []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(scheduler.run, endless, items, None, is_cancelled.is_set, batch_sizes.append)
        try:
            wait_until(lambda: len(batch_sizes) == 2)
            assert scheduler.run(short, items) == short(items)
            assert not future.done()
        finally:
            is_cancelled.set()
        assert isinstance(future.exception(), concurrent.futures.CancelledError)
    wait_until(lambda: not scheduler._queues, timeout=10)


@pytest.mark.parametrize("variant", ["local_relative", "linear"])
@pytest.mark.parametrize("search", SEARCHES)
def test_only_the_counts_and_the_collector_read_values_from_the_device(variant, search, monkeypatch):
    """The meta device takes a GPU's branches, and has no values: any other wait for it would raise."""
    job = create_job(get_engine(variant, create_reference_engine, device="meta"), search)
    module, options = job.engine.module, resolve_options(job.options)
    state, calls = module.init_state(3, options.beam_size), []
    state.row_count, state.cache.self_kv.free_entries = 2, torch.arange(2, device="meta")
    if job.has_terms:
        *tensors, count = init_constraints(torch.full([3, 2, 2], 5), options.beam_size, PAD_ID)
        state.constraints = ConstraintState(*(tensor.to("meta") for tensor in tensors), count)
    monkeypatch.setattr(state, "update_counts", lambda: calls.append("update_counts"))
    monkeypatch.setattr(state.cache.self_kv, "reserve", lambda *_: calls.append("reserve"))
    module.step(state, options)
    assert calls == ["reserve", "update_counts"]


@needs_gpu
@pytest.mark.parametrize("variant", ["default", "local_relative", "linear"])
@pytest.mark.parametrize("search", SEARCHES)
def test_cuda_agrees_with_the_cpu_and_waits_at_most_twice_in_a_step(variant, search, monkeypatch):
    job, items = create_job(get_engine(variant, precision="float32", device="cuda"), search), create_items(9)
    step, wait_counts = job.engine.module.step, []

    def count_waits(*arguments):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        wait_counts.append(sum("called a synchronizing" in str(warning.message) for warning in caught))

    monkeypatch.setattr(job.engine.module, "step", count_waits)
    expected = create_job(get_engine(variant, precision="float32"), search)(items)
    assert get_ids(run_with_random_admissions(job, items, monkeypatch)) == get_ids(expected)
    assert min(wait_counts) >= 1 and max(wait_counts) <= 2
