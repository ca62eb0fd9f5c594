"""Distil two teachers on Multi30k, and compare each student with the same model trained without a teacher.

    python -m benchmarks.quality.distillation [DIRECTORY [multi30k] [t5]]

The teacher `multi30k` is trained from `teacher.yaml`; `t5` is t5-small. Finished runs in DIRECTORY are
reused. Each model is exported, which checks its parity, and is timed and scored in int8 on test_2016_flickr.
The timings need an idle machine.
"""

import sys
from pathlib import Path

from benchmarks import serving
from benchmarks.support.corpora import read_dataset
from benchmarks.whole_path import run_command
from jaxnmt.run.directory import RunDirectory

TEACHER_RECIPE = Path(__file__).with_name("teacher.yaml")
DATA_OVERRIDES = ["data.dataset=multi30k", "data.source_lang=en", "data.target_lang=de"]
STUDENT_OVERRIDES = {
    "multi30k": [
        "train.steps=4000",
        "distill.sequence_level=false",
        "distill.soft_weight=0.9",
        "distill.fine_tune=0.1",
    ],
    # t5-small translates captions worse than a student trained on the references, so keep the references.
    "t5": ["train.steps=1000", "distill.sequence_level=false"],
}


def ensure_model(model_directory: Path, *arguments: object) -> Path:
    """Run `jaxnmt` with `arguments` unless `model_directory` exists, and return `model_directory`."""
    if not model_directory.exists():
        seconds = run_command("jaxnmt", *arguments).seconds
        print(f"{model_directory}: {seconds / 60:.1f} minutes", flush=True)
    return model_directory


def prepare_teacher(teacher_name: str, directory: Path) -> Path:
    model_directory = directory / "teacher/model"
    if teacher_name == "t5":
        return ensure_model(model_directory, "import", serving.T5_NAME, "--out", model_directory)
    return ensure_model(model_directory, "train", "--config", TEACHER_RECIPE, "--out", model_directory.parent)


def train_student(teacher_name: str, teacher_directory: Path, directory: Path) -> Path:
    options = ["--teacher", teacher_directory, *DATA_OVERRIDES, *STUDENT_OVERRIDES[teacher_name]]
    return ensure_model(directory / "student/model", "distill", "--out", directory / "student", *options)


def train_baseline(directory: Path) -> Path:
    """Train on the references only, with the student's initial weights, stage 1 schedule and total steps."""
    config = RunDirectory(directory / "student/stage1").read_record().config
    step_count = round(config.train.steps / (1 - config.distill.fine_tune))
    recipe_path = directory / "baseline.yaml"
    recipe_path.write_text(config.model_dump_json(exclude={"data", "distill", "tune"}))
    options = ["--config", recipe_path, "--out", directory / "baseline", *DATA_OVERRIDES]
    return ensure_model(directory / "baseline/model", "train", *options, f"train.steps={step_count}")


def compare_models(teacher_name: str, directory: Path) -> None:
    teacher_directory = prepare_teacher(teacher_name, directory)
    model_directories = {
        "teacher": teacher_directory,
        "student": train_student(teacher_name, teacher_directory, directory),
        "baseline": train_baseline(directory),
    }
    valid_pairs, test_pairs = read_dataset("multi30k", ["valid", "test"], ("en", "de"))
    export_paths = {
        name: serving.export_model(model_directory, f"{teacher_name}-{name}", "--int8")
        for name, model_directory in model_directories.items()
    }
    jobs = {name: serving.create_torchnmt_job(path) for name, path in export_paths.items()}
    teacher_job_name = "teacher"
    if teacher_name == "t5":
        teacher_job_name = "CTranslate2 int8, beam 4"
        tuning_sources = [source for source, _ in valid_pairs[:128]]
        task = serving.Task(teacher_name, teacher_directory, tuning_sources, test_pairs, shortlist_texts=[])
        jobs[teacher_job_name] = serving.tune_ctranslate2(task)
    print(teacher_name, {name: f"{path.stat().st_size / 1e6:.1f} MB" for name, path in export_paths.items()})
    serving.compare_jobs(jobs, test_pairs, dict.fromkeys(["student", "baseline"], teacher_job_name))


def main(directory: Path, teacher_names: list[str]) -> None:
    serving.OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for teacher_name in teacher_names:
        compare_models(teacher_name, directory / teacher_name)


if __name__ == "__main__":
    main(
        Path(sys.argv[1] if len(sys.argv) > 1 else "runs/distillation").absolute(),
        sys.argv[2:] or list(STUDENT_OVERRIDES),
    )
