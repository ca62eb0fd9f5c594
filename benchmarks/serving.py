"""Compare exports with CTranslate2 and transformers, on the same weights and in the same run.

    python -m benchmarks.serving [t5] [multi30k] [cuda]

`t5` is t5-small on newstest2014, for which NMT_DATA must hold wmt/newstest2013.* and wmt/newstest2014.*.
`multi30k` is the model of `plain.yaml` on Multi30k. `cuda` is t5-small on a GPU. Throughput is in
source words per second. Run this on an idle machine.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.support.corpora import read_dataset, read_newstest
from benchmarks.whole_path import PLAIN_RECIPE, run_command
from nmtcore import metrics
from nmtcore.model.directory import load_model
from nmtcore.model.positions import compute_sinusoid_table
from nmtcore.readers.pairs import Pair
from nmtcore.system.hardware import count_usable_cores

Job = dict[str, Any]  # An engine and its settings, as `benchmarks.support.timed_run` reads them.
T5_NAME = "google-t5/t5-small"
OUTPUT_DIRECTORY = Path("runs/serving")
PEER_PYTHON = ".venv-peers/bin/python"
THROUGHPUT_SENTENCE_COUNT = 1000
TUNING_SENTENCE_COUNT = 300
LATENCY_SENTENCE_COUNT = 100
ROUND_COUNT = 2
CORE_COUNT = count_usable_cores()


class Task(NamedTuple):
    name: str
    model_directory: Path
    tuning_sources: list[str]
    test_pairs: list[Pair]
    shortlist_texts: list[str]


def count_words(sentences: list[str]) -> int:
    return len(" ".join(sentences).split())


def run_job(job: Job, sources: list[str], **overrides: object) -> dict[str, Any]:
    """Translate `sources` in a subprocess. The result has `texts`, `seconds` and `peak_mib`."""
    python = PEER_PYTHON if job["engine"] == "ctranslate2" else sys.executable
    process = subprocess.run(
        [python, "-m", "benchmarks.support.timed_run"],
        input=json.dumps(job | overrides | {"sources": sources}, default=str),
        env=os.environ | job.get("environment", {}),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(process.stdout)


def tune_job(job: Job, search_space: Sequence[list[Job]], sources: list[str], **overrides: object) -> Job:
    """Find the fastest settings by coordinate descent: one list of `search_space` at a time."""
    best_seconds = run_job(job, sources, **overrides)["seconds"]
    for choices in search_space:
        for candidate in [job | choice for choice in choices if job | choice != job]:
            if (seconds := run_job(candidate, sources, **overrides)["seconds"]) < best_seconds:
                job, best_seconds = candidate, seconds
    settings = {key: value for key, value in job.items() if key not in ("path", "directory")}
    print("tuned:", settings, overrides, flush=True)
    return job


def _build_ctranslate2_search_space() -> tuple[list[Job], list[Job], list[Job]]:
    """Return the choices of kernels, of threads and of batch sizes."""
    if "avx512f" in Path("/proc/cpuinfo").read_text():
        force_avx512 = {"CT2_FORCE_CPU_ISA": "AVX512"}
        environments = [{}, force_avx512, force_avx512 | {"CT2_USE_MKL": "1"}]
    else:
        environments = [{}, {"CT2_USE_MKL": "1"}]
    thread_counts = {1, min(2, CORE_COUNT), CORE_COUNT}
    return (
        [{"environment": environment} for environment in environments],
        [{"workers": CORE_COUNT // count, "threads": count} for count in thread_counts],
        [{"batch_size": size} for size in (8, 16, 32, 64, 128)],
    )


def tune_ctranslate2(task: Task) -> Job:
    """Return CTranslate2's fastest job for beam 4."""
    path = OUTPUT_DIRECTORY / f"{task.name}-ctranslate2"
    shutil.rmtree(path, ignore_errors=True)  # An existing conversion may hold stale weights.
    config = load_model(task.model_directory).metadata.model
    np.save(path.with_suffix(".positions.npy"), compute_sinusoid_table(config))
    job = {"engine": "ctranslate2", "directory": task.model_directory, "path": path, "beam": 4}
    job |= {"batch_size": 32, "workers": CORE_COUNT, "threads": 1, "environment": {}}
    return tune_job(job, _build_ctranslate2_search_space(), task.tuning_sources)


def export_model(model_directory: Path, name: str, *flags: str) -> Path:
    path = OUTPUT_DIRECTORY / f"{name}.pt"
    run_command("torchnmt", "export", model_directory, "--out", path, *flags)
    return path


def create_torchnmt_job(
    path: Path, device: str = "cpu", engine: str = "auto", **search_options: object
) -> Job:
    return {
        "engine": "torchnmt",
        "path": path,
        "device": device,
        "torch_engine": engine,
        "search": search_options,
    }


def compare_jobs(jobs: dict[str, Job], pairs: list[Pair], baselines: dict[str, str]) -> dict[str, list[str]]:
    """Time the jobs in interleaved rounds on the first pairs, score them on all pairs, and print a table.

    `baselines` maps a job's name to the job that its speedup is relative to. Returns each job's translations.
    """
    sources, references = map(list, zip(*pairs, strict=True))
    timed_sources, untimed_sources = sources[:THROUGHPUT_SENTENCE_COUNT], sources[THROUGHPUT_SENTENCE_COUNT:]
    word_count = count_words(timed_sources)
    rounds = [{name: run_job(job, timed_sources) for name, job in jobs.items()} for _ in range(ROUND_COUNT)]
    throughputs = {name: [word_count / results[name]["seconds"] for results in rounds] for name in jobs}
    print("| engine and search | words/s, by round | speedup | peak MiB | BLEU |")
    translations = {}
    for name, job in jobs.items():
        translations[name] = rounds[0][name]["texts"]
        if untimed_sources:
            translations[name] += run_job(job, untimed_sources)["texts"]
        report = metrics.evaluate(translations[name], references, "de")
        speedup = ""
        if name in baselines:
            baseline_throughput = statistics.mean(throughputs[baselines[name]])
            speedup = f"{statistics.mean(throughputs[name]) / baseline_throughput:.2f}×"
        print(
            f"| {name} | {', '.join(f'{throughput:,.0f}' for throughput in throughputs[name])} | {speedup} "
            f"| {rounds[0][name]['peak_mib']:,.0f} | {report['bleu']:.2f} ± {report['bleu_interval']:.2f} |",
            flush=True,
        )
    return translations


def compare_with_ctranslate2(task: Task) -> None:
    print(f"\n# {task.name}")
    shortlist_text = OUTPUT_DIRECTORY / "shortlist.txt"
    shortlist_model = OUTPUT_DIRECTORY / f"{task.name}-shortlist"
    shortlist_text.write_text("\n".join(task.shortlist_texts), encoding="utf-8")
    run_command("torchnmt", "shortlist", task.model_directory, shortlist_text, "--out", shortlist_model)
    float32_path = export_model(task.model_directory, task.name)
    int8_path = export_model(task.model_directory, f"{task.name}-int8", "--int8")
    shortlist_path = export_model(shortlist_model, f"{task.name}-shortlist", "--int8")
    print(f"the int8 file is {int8_path.stat().st_size / float32_path.stat().st_size:.1%} of the float32 one")

    kernels, threads, batch_sizes = _build_ctranslate2_search_space()
    beam_job = tune_ctranslate2(task)
    greedy_job = tune_job(beam_job | {"beam": 1}, [batch_sizes], task.tuning_sources)
    latency_job = tune_job(beam_job, [threads, kernels], task.tuning_sources[:15], is_sequential=True)
    jobs = {
        "CTranslate2 int8, beam 4": beam_job,
        "int8, default": create_torchnmt_job(int8_path),
        "int8, default, shortlist": create_torchnmt_job(shortlist_path),
        "int8, beam 4": create_torchnmt_job(int8_path, beam=4),
        "CTranslate2 int8, greedy": greedy_job,
        "int8, greedy": create_torchnmt_job(int8_path, beam=1),
        "int8, sampling at 0.7": create_torchnmt_job(int8_path, temperature=0.7),
        "int8, default, TorchScript": create_torchnmt_job(int8_path, engine="torchscript"),
        "float32, beam 4": create_torchnmt_job(float32_path, beam=4),
    }
    baselines = {
        "int8, default": "CTranslate2 int8, beam 4",
        "int8, default, shortlist": "CTranslate2 int8, beam 4",
        "int8, default, TorchScript": "CTranslate2 int8, beam 4",
        "int8, beam 4": "CTranslate2 int8, beam 4",
        "int8, greedy": "CTranslate2 int8, greedy",
    }
    batch_translations = compare_jobs(jobs, task.test_pairs, baselines)

    sources = [source for source, _ in task.test_pairs[:LATENCY_SENTENCE_COUNT]]
    for name in ("CTranslate2 int8, beam 4", "int8, default", "int8, beam 4"):
        result = run_job(latency_job if "CTranslate2" in name else jobs[name], sources, is_sequential=True)
        match_count = sum(map(str.__eq__, result["texts"], batch_translations[name]))
        print(
            f"one sentence, {name}: median {result['seconds'] * 1000:.1f} ms; "
            f"{match_count} identical to the batched translations"
        )
    bf16_path = export_model(task.model_directory, f"{task.name}-bf16", "--bf16")
    bf16_seconds = run_job(create_torchnmt_job(bf16_path, beam=4), task.tuning_sources)["seconds"]
    float32_seconds = run_job(jobs["float32, beam 4"], task.tuning_sources)["seconds"]
    print(f"bf16 is {float32_seconds / bf16_seconds:.2f}× as fast as float32")


def compare_with_transformers(task: Task, device: str) -> None:
    is_cuda = device == "cuda"
    sources = [source for source, _ in task.test_pairs[: THROUGHPUT_SENTENCE_COUNT if is_cuda else 200]]
    tuning_sources = task.tuning_sources if is_cuda else task.tuning_sources[:64]
    batch_sizes = [{"batch_size": size} for size in ((64, 256) if is_cuda else (8, 32))]
    prefix = load_model(task.model_directory).metadata.tokenizer.source_prefix
    job = {"engine": "transformers", "path": T5_NAME, "prefix": prefix, "device": device, "beam": 4}
    transformers_result = run_job(tune_job(job | {"batch_size": 16}, [batch_sizes], tuning_sources), sources)
    export_path = export_model(task.model_directory, task.name)
    torchnmt_result = run_job(create_torchnmt_job(export_path, device, beam=4), sources)
    for name, result in (("transformers", transformers_result), ("torchnmt", torchnmt_result)):
        throughput = count_words(sources) / result["seconds"]
        print(f"{name}, float32, beam 4, {device}: {throughput:,.0f} words/s, {result['peak_mib']:,.0f} MiB")
    print(f"speedup: {transformers_result['seconds'] / torchnmt_result['seconds']:.2f}×")


def compare_cli_with_api(task: Task) -> None:
    """Compare `torchnmt translate`, start-up included, with the Python call, start-up excluded."""
    path = OUTPUT_DIRECTORY / f"{task.name}-int8.pt"
    sources = [source for source, _ in task.test_pairs]
    for copy_count in (5, 50):
        # The prefix makes the copies distinct, because duplicate lines are translated only once.
        lines = [f"{copy_index} {source}" for copy_index in range(copy_count) for source in sources]
        result = run_job({"engine": "cli", "path": path}, lines)
        ratio = run_job(create_torchnmt_job(path), lines)["seconds"] / result["seconds"]
        print(f"command line, {len(lines):,} lines: {ratio:.0%} of the API, {result['peak_mib']:,.0f} MiB")


def prepare_t5_task() -> Task:
    valid_pairs, test_pairs = read_newstest(2013), read_newstest(2014)
    run_command("jaxnmt", "import", T5_NAME, "--out", OUTPUT_DIRECTORY / "t5")
    (caption_pairs,) = read_dataset("multi30k", ["train"], ("en", "de"))
    tuning_sources = [source for source, _ in valid_pairs[:: len(valid_pairs) // TUNING_SENTENCE_COUNT]]
    shortlist_texts = [target for _, target in valid_pairs + caption_pairs]
    return Task("t5", OUTPUT_DIRECTORY / "t5", tuning_sources, test_pairs, shortlist_texts)


def prepare_multi30k_task() -> Task:
    train_pairs, valid_pairs, test_pairs = read_dataset("multi30k", ["train", "valid", "test"], ("en", "de"))
    run_command("jaxnmt", "train", "--config", PLAIN_RECIPE, "--out", OUTPUT_DIRECTORY / "plain")
    tuning_sources = [source for source, _ in valid_pairs]
    shortlist_texts = [target for _, target in train_pairs]
    return Task("multi30k", OUTPUT_DIRECTORY / "plain/model", tuning_sources, test_pairs, shortlist_texts)


def main(scenarios: list[str]) -> None:
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for scenario in scenarios:
        task = prepare_multi30k_task() if scenario == "multi30k" else prepare_t5_task()
        if scenario != "cuda":
            compare_with_ctranslate2(task)
        if scenario == "multi30k":
            compare_cli_with_api(task)
        else:
            compare_with_transformers(task, "cuda" if scenario == "cuda" else "cpu")


if __name__ == "__main__":
    main(sys.argv[1:] or ["t5", "multi30k"])
