"""BLEU on Multi30k's `val` as a function of wall-clock time: `multi30k_quick` and two Eole recipes.

    python -m benchmarks.time_to_quality [DIRECTORY [RUN ...]]

Each run is pinned to one core. Checkpoints are scored afterwards, with beam 4. The time of jaxnmt's last
checkpoint includes a validation. Finished runs in DIRECTORY are reused. The plot is written to
docs/time_to_quality.png.
"""

import concurrent.futures
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.support.corpora import read_dataset
from benchmarks.support.eole_peer import EoleRun
from benchmarks.whole_path import BIN_DIRECTORY
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.setup import resolve_config_and_texts
from jaxnmt.training.checkpoint import Checkpoints
from nmtcore import metrics
from nmtcore.model.directory import Model, save_model
from nmtcore.system.hardware import has_cpu_bf16

TARGET_BLEU = 35


def build_eole_recipe(step_count: int, batch_tokens: int, learning_rate: float) -> dict[str, Any]:
    """Tuned in six short runs over position encoding, learning rate, activation and initialisation."""
    model = {
        "embeddings": {"position_encoding_type": "Rotary", "normalize": True},
        "rope_config": {"rotary_interleave": False},
        "mlp_activation_fn": "gated-silu",
    }
    training = {
        "train_steps": step_count,
        "batch_size": batch_tokens,
        "learning_rate": learning_rate,
        "warmup_steps": step_count // 12,
        "weight_decay": 0.1,
        "param_init_method": "normal",
        "param_init": 0.05,
        "save_checkpoint_steps": step_count // 6,
    }
    if has_cpu_bf16():  # Eole's fastest setting in `benchmarks.against_eole`.
        training |= {"compute_dtype": "bf16", "use_amp": True}
    return {"report_every": 200, "model": model, "training": training}


EOLE_RECIPES = {
    "eole_2048": build_eole_recipe(3600, 2048, 3e-3),
    "eole_1024": build_eole_recipe(6600, 1024, 2e-3),
}
# `multi30k_quick` unchanged, and a shorter schedule that only aims at TARGET_BLEU.
JAXNMT_OVERRIDES = {
    "jaxnmt_quick": [],
    "jaxnmt_600_steps": ["optimizer.learning_rate=0.0126", "model.dropout=0", "train.steps=600"],
}
Curve = list[tuple[float, float]]  # (minutes, BLEU) for each checkpoint


def read_validation_set() -> tuple[list[str], list[str]]:
    (pairs,) = read_dataset("multi30k", ["valid"], ("en", "de"))
    return [source for source, _ in pairs], [reference for _, reference in pairs]


def compute_bleu(hypotheses: list[str], references: list[str]) -> float:
    return metrics.compute_bleu(metrics.compute_bleu_statistics(hypotheses, references, "de"))


def get_elapsed_minutes(checkpoint_path: Path, start_time: float) -> float:
    return (checkpoint_path.stat().st_mtime - start_time) / 60


def measure_jaxnmt_curve(directory: Path) -> Curve:
    import torchnmt

    run = RunDirectory(directory)
    command = [BIN_DIRECTORY / "jaxnmt", "train", "--config", "multi30k_quick", "--out", directory]
    command += ["train.validate_every=100000", "train.checkpoint_every=100", "train.keep_checkpoints=100"]
    command += JAXNMT_OVERRIDES[directory.name]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(directory / "empty_cache")}
    start_time = time.time()
    subprocess.run(command, env=environment, check=True)

    sources, references = read_validation_set()
    metadata, tokenizer = run.load_metadata()
    checkpoints = Checkpoints(run.checkpoints)
    curve = []
    for step in checkpoints.list_steps()[2:]:
        weights = checkpoints.load_weights(step, metadata.model)
        save_model(Model(metadata, tokenizer, weights), directory / "scored")
        results = torchnmt.load(directory / "scored").translate(sources, beam=4)
        bleu = compute_bleu([result.text for result in results], references)
        curve.append((get_elapsed_minutes(run.checkpoints / str(step), start_time), bleu))
    return curve


def measure_eole_curve(directory: Path) -> Curve:
    corpus_run = RunDirectory(directory / "corpus")
    corpus_run.start_or_resume(*resolve_config_and_texts("multi30k_quick", {}, corpus_run.cache))
    eole = EoleRun(corpus_run, directory, EOLE_RECIPES[directory.name])
    start_time = time.time()
    for report in eole.train():
        print(directory.name, report, file=sys.stderr)

    sources, references = read_validation_set()
    paths_by_step = {int(path.name.removeprefix("step_")): path for path in directory.glob("model/step_*")}
    curve = []
    for step, path in sorted(paths_by_step.items()):
        minutes = get_elapsed_minutes(path, start_time)
        curve.append((minutes, compute_bleu(eole.translate(step, sources, beam=4), references)))
    return curve


def record_curve(directory: Path, core: int) -> None:
    os.sched_setaffinity(0, {core})
    curve_path = directory.with_suffix(".json")
    if not curve_path.exists():
        measure_curve = measure_eole_curve if directory.name in EOLE_RECIPES else measure_jaxnmt_curve
        curve_path.write_text(json.dumps(measure_curve(directory)))


def summarize_curve(curve: Curve) -> str:
    minutes, scores = np.array(curve).T
    final_score = f"{scores[-1]:.1f} after {minutes[-1]:.1f} minutes"
    if scores.max() < TARGET_BLEU:
        return f"never reaches {TARGET_BLEU}; {final_score}"
    crossing_index = int(np.argmax(scores >= TARGET_BLEU))
    interval = slice(max(crossing_index - 1, 0), crossing_index + 1)
    crossing_minutes = np.interp(TARGET_BLEU, scores[interval], minutes[interval])
    return f"reaches {TARGET_BLEU} after {crossing_minutes:.1f} minutes; {final_score}"


def report_curves(directory: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for curve_path in sorted(directory.glob("*.json"), reverse=True):
        curve = json.loads(curve_path.read_text())
        print(f"{curve_path.stem}: {summarize_curve(curve)}")
        axes.plot(*zip(*curve, strict=True), "o-", markersize=4, label=curve_path.stem.replace("_", " "))
    axes.axhline(TARGET_BLEU, color="grey", linestyle=":")
    axes.set(
        xlabel="minutes on one core, start-up included", ylabel="sacreBLEU on val, beam 4", xlim=(0, None)
    )
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig("docs/time_to_quality.png", dpi=110)


def main(directory: Path, run_names: list[str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    run_directories = [directory / name for name in run_names]
    cores = os.sched_getaffinity(0)
    for offset in range(0, len(run_directories), len(cores)):
        with concurrent.futures.ProcessPoolExecutor(len(cores)) as pool:
            list(pool.map(record_curve, run_directories[offset:], cores))
    report_curves(directory)


if __name__ == "__main__":
    main(
        Path(sys.argv[1] if len(sys.argv) > 1 else "runs/time_to_quality").absolute(),
        sys.argv[2:] or [*EOLE_RECIPES, *JAXNMT_OVERRIDES],
    )
