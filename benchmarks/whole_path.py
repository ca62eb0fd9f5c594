"""Train `multi30k_quick`, export it, and check that every interface gives the same test translations.

    python -m benchmarks.whole_path [RUN]

A finished RUN is reused. This reports timings, so run it on an idle machine.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import requests

import torchnmt
from benchmarks.support.corpora import read_dataset
from jaxnmt.data.datasets import fetch_multi30k
from nmtcore import metrics

BIN_DIRECTORY = Path(sys.executable).parent
PLAIN_RECIPE = str(Path(__file__).with_name("plain.yaml"))
TIE_TOLERANCE = 1e-4  # Interfaces may choose differently between hypotheses whose scores are this close.


class CommandResult(NamedTuple):
    stdout: str
    seconds: float


def run_command(program: str, *arguments: object, stdin: str = "") -> CommandResult:
    """Run and time a program of this virtual environment."""
    start_time = time.perf_counter()
    command = [str(BIN_DIRECTORY / program), *map(str, arguments)]
    stdout = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
    return CommandResult(stdout, time.perf_counter() - start_time)


def translate_over_http(export_path: Path, sources: list[str]) -> dict[str, tuple[list[str], float]]:
    """Return the translations and the seconds for one request in total, and for one per sentence."""
    command = [str(BIN_DIRECTORY / "torchnmt"), "serve", str(export_path), "--port", "0", "--beam", "4"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, requests.Session() as client:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving on")).split()[-1]

            def request_translation(query: str | list[str]) -> Any:
                response = client.post(f"{url}/translate", json={"q": query}, timeout=600)
                return response.json()["translatedText"]

            start_time = time.perf_counter()
            batched = request_translation(sources)
            batch_end_time = time.perf_counter()
            sequential = [request_translation(source) for source in sources]
            return {
                "HTTP, one request": (batched, batch_end_time - start_time),
                "HTTP, one request per sentence": (sequential, time.perf_counter() - batch_end_time),
            }
        finally:
            server.terminate()


def main(run_directory: Path) -> None:
    model_directory, export_path = run_directory / "model", run_directory / "model.pt"
    if not model_directory.exists():
        training = run_command("jaxnmt", "train", "--config", "multi30k_quick", "--out", run_directory)
        print(f"training: {training.seconds:.0f} s")
    print(f"export: {run_command('torchnmt', 'export', model_directory, '--out', export_path).seconds:.1f} s")
    source_path, reference_path = fetch_multi30k(["val.en.gz", "val.de.gz"])
    options = ["--source", source_path, "--reference", reference_path, "--beam", 4, "--json"]
    print("val:", run_command("torchnmt", "evaluate", export_path, *options).stdout)

    (pairs,) = read_dataset("multi30k", ["test"], ("en", "de"))
    sources, references = map(list, zip(*pairs, strict=True))
    stdin = "\n".join(sources)
    results = {}
    for name, program, model_arguments in (
        ("JAX", "jaxnmt", [model_directory]),
        ("kernels", "torchnmt", [model_directory]),
        ("TorchScript", "torchnmt", [export_path, "--engine", "torchscript"]),
    ):
        stdout, seconds = run_command(program, "translate", *model_arguments, "--beam", 4, stdin=stdin)
        results[f"{name}, command line"] = stdout.splitlines(), seconds
        seconds = run_command(program, "translate", *model_arguments, stdin=sources[0]).seconds
        print(f"{name}, one sentence with start-up: {seconds:.1f} s")
    translator = torchnmt.load(export_path)
    start_time = time.perf_counter()
    translations = [result.text for result in translator.translate(sources, beam=4)]
    results["kernels, Python"] = translations, time.perf_counter() - start_time
    results |= translate_over_http(export_path, sources)

    expected = results["JAX, command line"][0]
    print("test_2016_flickr:", json.dumps(metrics.evaluate(expected, references, "de")))
    failure_count = 0
    for name, (actual, seconds) in results.items():
        mismatches = [
            (source, [expected_text, actual_text])
            for source, expected_text, actual_text in zip(sources, expected, actual, strict=True)
            if expected_text != actual_text
        ]
        print(f"{name}: {seconds:.1f} s, {len(actual) - len(mismatches)} of {len(actual)} identical to JAX")
        for source, hypotheses in mismatches:
            expected_score, actual_score = translator.score([source, source], hypotheses)
            failure_count += abs(expected_score - actual_score) > TIE_TOLERANCE
            print(f"  scores {expected_score:.6f} and {actual_score:.6f}: {hypotheses}")
    jax_lines = run_command("jaxnmt", "translate", model_directory, stdin=stdin).stdout.splitlines()
    for engine in ("auto", "torchscript"):
        stdout = run_command("torchnmt", "translate", export_path, "--engine", engine, stdin=stdin).stdout
        match_count = sum(map(str.__eq__, jax_lines, stdout.splitlines()))
        print(f"default search, --engine {engine}: {match_count} identical to JAX")
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/multi30k_quick"))
