"""Time every command, Python call and endpoint on a small and a large input. Commands include start-up.

    python -m benchmarks.every_command [MODEL]

MODEL is the model directory that `benchmarks.whole_path` writes. JAX starts with an empty compilation cache.
Run this on an idle machine.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import requests

import torchnmt
from benchmarks.preparation import generate_corpus
from benchmarks.service import start_server
from benchmarks.serving import T5_NAME
from benchmarks.support.corpora import read_dataset
from benchmarks.whole_path import BIN_DIRECTORY, run_command

LINE_COUNTS = (1, 10_000)
PAIR_COUNTS = (3_000, 300_000)
HTTP_SENTENCE_COUNTS = (1, 1000)


def print_row(name: str, measure_seconds: Callable[..., float], *inputs: object) -> None:
    """Print a Markdown table row with `measure_seconds(value)` for each value of `inputs`."""
    print(f"| {name} | {' | '.join(f'{measure_seconds(value):.3g} s' for value in inputs)} |", flush=True)


def time_command(program: str, *arguments: object) -> float:
    return run_command(program, *arguments).seconds


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def measure_startup(export_path: Path) -> None:
    for command in (
        ["jaxnmt", "--help"],
        ["torchnmt", "--help"],
        ["python", "-c", "import torch"],
        ["torchnmt", "translate", str(export_path)],
    ):
        min_seconds = min(run_command(*command, stdin="A dog runs.").seconds for _ in range(5))
        print(f"| {' '.join(command)}, best of five | {min_seconds:.2f} s |", flush=True)


def measure_corpus_commands(model_directory: Path, directory: Path) -> None:
    generate_corpus(directory, max(PAIR_COUNTS))
    for language in ("en", "de"):
        lines = (directory / f"train.{language}").read_text().splitlines(keepends=True)
        for pair_count in PAIR_COUNTS:
            (directory / f"{pair_count}.{language}").write_text("".join(lines[:pair_count]))

    def time_inspect(pair_count: int) -> float:
        return time_command(
            "jaxnmt", "inspect", directory / f"{pair_count}.en", directory / f"{pair_count}.de"
        )

    def time_short_run(subcommand: str, pair_count: int, *options: object) -> float:
        corpus = ["--source", directory / f"{pair_count}.en", "--target", directory / f"{pair_count}.de"]
        overrides = [
            "train.steps=10",
            "train.validate_every=10",
            "train.batch_tokens=2048",
            "data.hold_out=20",
        ]
        run_directory = directory / f"{subcommand}{pair_count}"
        return time_command("jaxnmt", subcommand, *corpus, "--out", run_directory, *overrides, *options)

    def time_convert(pair_count: int) -> float:
        run_directory = directory / f"train{pair_count}"
        return time_command("jaxnmt", "convert", run_directory, "--out", directory / "converted")

    print_row("inspect", time_inspect, *PAIR_COUNTS)
    print_row("train, 10 steps", lambda count: time_short_run("train", count), *PAIR_COUNTS)
    print_row("convert", time_convert, *PAIR_COUNTS)
    print_row(
        "tune, one such trial", lambda count: time_short_run("tune", count, "--trials", 1), PAIR_COUNTS[0]
    )
    teacher = ["--teacher", model_directory]
    print_row("distill, 10 steps", lambda count: time_short_run("distill", count, *teacher), PAIR_COUNTS[0])


def measure_model_commands(model_directory: Path, directory: Path) -> None:
    t5_directory = directory / "t5"
    models = (model_directory, t5_directory)
    export_options = ["--int8", "--out", directory / "int8.pt"]
    attention_options = ["A dog runs through the snow.", "--out", directory / "attention.png"]
    print_row(
        "import t5-small", lambda path: time_command("jaxnmt", "import", T5_NAME, "--out", path), t5_directory
    )
    print_row("verify", lambda path: time_command("jaxnmt", "verify", path), *models)
    print_row("export", lambda path: time_command("torchnmt", "export", path, *export_options), *models)
    print_row(
        "attention", lambda path: time_command("torchnmt", "attention", path, *attention_options), *models
    )


def measure_text_commands(
    model_directory: Path, export_path: Path, directory: Path, sources: list[str], targets: list[str]
) -> None:
    source_paths = {count: directory / f"{count}.en" for count in LINE_COUNTS}
    target_paths = {count: directory / f"{count}.de" for count in LINE_COUNTS}
    for count in LINE_COUNTS:
        source_paths[count].write_text("\n".join(sources[:count]), encoding="utf-8")
        target_paths[count].write_text("\n".join(targets[:count]), encoding="utf-8")

    def time_translate(program: str, model_path: Path, line_count: int) -> float:
        return time_command(program, "translate", model_path, "--input", source_paths[line_count])

    def time_pair_command(subcommand: str, target_flag: str, line_count: int) -> float:
        options = ["--source", source_paths[line_count], target_flag, target_paths[line_count]]
        return time_command("torchnmt", subcommand, export_path, *options)

    def time_shortlist(line_count: int) -> float:
        options = [target_paths[line_count], "--out", directory / "shortlist"]
        return time_command("torchnmt", "shortlist", model_directory, *options)

    print_row("translate", lambda count: time_translate("torchnmt", export_path, count), *LINE_COUNTS)
    print_row("in JAX", lambda count: time_translate("jaxnmt", model_directory, count), *LINE_COUNTS)
    print_row("evaluate", lambda count: time_pair_command("evaluate", "--reference", count), *LINE_COUNTS)
    print_row("score", lambda count: time_pair_command("score", "--target", count), *LINE_COUNTS)
    print_row("shortlist", time_shortlist, *LINE_COUNTS)


def measure_python_calls(export_path: Path, sources: list[str], targets: list[str]) -> None:
    print_row("Python load", lambda path: time_call(torchnmt.load, path), export_path)
    translator = torchnmt.load(export_path)

    def time_score(line_count: int) -> float:
        return time_call(translator.score, sources[:line_count], targets[:line_count])

    def measure_median_latency(line_count: int) -> float:
        return statistics.median(time_call(translator.translate, [source]) for source in sources[:line_count])

    print_row(
        "Python translate", lambda count: time_call(translator.translate, sources[:count]), *LINE_COUNTS
    )
    print_row("Python score", time_score, *LINE_COUNTS)
    attention_texts = (sources[0], " ".join(sources[:10]))
    print_row("Python attention", lambda text: time_call(translator.attention, text), *attention_texts)
    print_row("Python translate, one sentence per call", measure_median_latency, 100)


def measure_endpoints(export_path: Path, sources: list[str]) -> None:
    start_time = time.perf_counter()
    with start_server(BIN_DIRECTORY / "torchnmt", "serve", export_path, "--port", 0) as server:
        print_row("serve, until it listens", lambda _: time.perf_counter() - start_time, export_path)

        def time_post(path: str, text: str, **fields: object) -> float:
            body = {"q": text, **fields}
            return time_call(lambda: requests.post(server.url + path, json=body).raise_for_status())

        def time_get(path: str) -> float:
            return time_call(lambda: requests.get(server.url + path).raise_for_status())

        paragraphs = [f"<p><b>{source.replace(' ', '</b> ', 1)}</p>" for source in sources]
        texts = [" ".join(sources[:count]) for count in HTTP_SENTENCE_COUNTS]
        html_texts = ["".join(paragraphs[:count]) for count in HTTP_SENTENCE_COUNTS]
        glossary = {"man": "Herr", "dog": "Köter"}
        print_row("/translate", lambda text: time_post("/translate", text), *texts)
        print_row("with HTML", lambda text: time_post("/translate", text, format="html"), *html_texts)
        print_row("with a glossary", lambda text: time_post("/translate", text, glossary=glossary), *texts)
        print_row("/detect", lambda text: time_post("/detect", text), *texts)
        for path in ("/", "/languages", "/health", "/metrics", "/openapi.json"):
            print_row(path, time_get, path)


def main(model_directory: Path, directory: Path) -> None:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory / "compilation_cache")
    export_path = directory / "model.pt"
    run_command("torchnmt", "export", model_directory, "--int8", "--out", export_path)
    (pairs,) = read_dataset("multi30k", ["train"], ("en", "de"))
    sources, targets = map(list, zip(*pairs, strict=True))
    measure_startup(export_path)
    measure_text_commands(model_directory, export_path, directory, sources, targets)
    measure_python_calls(export_path, sources, targets)
    measure_endpoints(export_path, sources)
    measure_model_commands(model_directory, directory)
    measure_corpus_commands(model_directory, directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(
            Path(sys.argv[1] if len(sys.argv) > 1 else "runs/multi30k_quick/model"), Path(temporary_directory)
        )
