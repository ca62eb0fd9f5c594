"""Fine-tune t5-small on medical leaflets: with defaults, mixed with general data, and with adversarial loss.

    python -m benchmarks.quality.adaptation [DIRECTORY [RUN ...]]

NMT_DATA must hold medical/adapt.*, medical/test.*, wmt/newstest2013.* (the general-domain data) and
wmt/newstest2014.*. Each model is exported, which checks its parity, and scored in int8.
Finished runs in DIRECTORY are reused. The run `baseline` is t5-small without fine-tuning.
"""

import json
import sys
from pathlib import Path

from benchmarks.whole_path import run_command
from jaxnmt.data.datasets import get_data_directory


def build_corpus_options(name: str, source_flag: str, target_flag: str) -> list[object]:
    directory = get_data_directory()
    return [source_flag, directory / f"{name}.en", target_flag, directory / f"{name}.de"]


GENERAL_DATA_OPTIONS = build_corpus_options("wmt/newstest2013", "--general-source", "--general-target")
RUN_OPTIONS = {
    "baseline": [],
    "default": [],
    "mixed": GENERAL_DATA_OPTIONS,
    "adversarial": [*GENERAL_DATA_OPTIONS, "adapt.adversarial=0.1"],
}


def main(directory: Path, run_names: list[str]) -> None:
    pretrained_model = directory / "baseline/model"
    if not pretrained_model.exists():
        run_command("jaxnmt", "import", "google-t5/t5-small", "--out", pretrained_model)
    for name in run_names:
        run_directory = directory / name
        if not (run_directory / "model").exists():
            options = [*build_corpus_options("medical/adapt", "--source", "--target"), *RUN_OPTIONS[name]]
            training = run_command(
                "jaxnmt", "train", "--init", pretrained_model, "--out", run_directory, *options
            )
            print(f"{name}: trained in {training.seconds / 60:.1f} minutes", flush=True)
        export_path = run_directory / "model.pt"
        run_command("torchnmt", "export", run_directory / "model", "--int8", "--out", export_path)
        for test_set in ("medical/test", "wmt/newstest2014"):
            options = build_corpus_options(test_set, "--source", "--reference")
            report = json.loads(run_command("torchnmt", "evaluate", export_path, "--json", *options).stdout)
            print(
                f"{name}, {test_set}: BLEU {report['bleu']:.1f} ± {report['bleu_interval']:.1f}", flush=True
            )


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/adaptation"), sys.argv[2:] or list(RUN_OPTIONS))
