"""Time one engine on a list of sentences in a separate process. Reads a JSON job on stdin, and prints JSON.

A job has `engine`, `sources` and the engine's settings. With `is_sequential`, each sentence is a separate
call, and `seconds` is their median.
"""

import json
import re
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

TranslateFunction = Callable[[list[str]], list[str]]


def load_torchnmt(job: dict[str, Any]) -> TranslateFunction:
    import torchnmt
    from nmtcore.system.allocator import configure_allocator

    if job["torch_engine"] == "torchscript":
        configure_allocator(one_arena=False)  # as the `torchnmt` command does
    translator = torchnmt.load(job["path"], job["device"], job["torch_engine"])
    return lambda texts: [result.text for result in translator.translate(texts, **job["search"])]


def load_ctranslate2(job: dict[str, Any]) -> TranslateFunction:
    from benchmarks.support import peer_ctranslate2

    return peer_ctranslate2.load_translator(job)


def load_transformers(job: dict[str, Any]) -> TranslateFunction:
    from parity_tests.oracle import Oracle

    oracle = Oracle(job["path"], job["prefix"])
    oracle.model.to(job["device"])

    def translate(texts: list[str]) -> list[str]:
        translations: dict[str, str] = {}
        sorted_texts = sorted(texts, key=len)
        for offset in range(0, len(texts), job["batch_size"]):
            batch = sorted_texts[offset : offset + job["batch_size"]]
            inputs = oracle.build_inputs(batch).to(job["device"])
            output_ids = oracle.model.generate(
                **inputs, num_beams=job["beam"], max_new_tokens=3 * inputs.input_ids.shape[1] + 10
            )
            outputs = oracle.tokenizer.batch_decode(output_ids, skip_special_tokens=True)
            translations.update(zip(batch, outputs, strict=True))
        return [translations[text] for text in texts]

    return translate


LOADERS = {"torchnmt": load_torchnmt, "ctranslate2": load_ctranslate2, "transformers": load_transformers}


def measure_cli(job: dict[str, Any]) -> dict[str, Any]:
    """Time `torchnmt translate`, start-up included."""
    command = [Path(sys.executable).with_name("torchnmt"), "translate", job["path"]]
    start_time = time.perf_counter()
    subprocess.run(command, input="\n".join(job["sources"]), text=True, capture_output=True, check=True)
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    return {"seconds": time.perf_counter() - start_time, "peak_mib": peak_mib}


def read_peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_python_api(job: dict[str, Any]) -> dict[str, Any]:
    """Time an engine's Python call, after a warm-up. Our memory is that above importing Torch and Numba."""
    if job["engine"] == "torchnmt":
        import numba  # noqa: F401
        import torch  # noqa: F401
    import_mib = read_peak_mib() if job["engine"] == "torchnmt" else 0
    translate = LOADERS[job["engine"]](job)
    translate(["This sentence warms the engine up.", "So does this one."])
    batches = [[source] for source in job["sources"]] if job.get("is_sequential") else [job["sources"]]
    translations, durations = [], []
    for batch in batches:
        start_time = time.perf_counter()
        translations += translate(batch)
        durations.append(time.perf_counter() - start_time)
    return {
        "texts": translations,
        "seconds": statistics.median(durations),
        "peak_mib": read_peak_mib() - import_mib,
    }


def main() -> None:
    job = json.load(sys.stdin)
    print(json.dumps(measure_cli(job) if job["engine"] == "cli" else measure_python_api(job)))


if __name__ == "__main__":
    main()
