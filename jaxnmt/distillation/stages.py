"""Distillation as two training runs: the student trains on the teacher's outputs, then on the references."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

import jaxnmt
from jaxnmt.config.overrides import ConfigDict, merge_configs
from jaxnmt.config.schema import Config
from jaxnmt.data.preparation import CLEANING_KEYS, prepare_data
from jaxnmt.data.text_store import TextStore
from jaxnmt.data.vocabulary_extension import extend_vocabulary
from jaxnmt.distillation.teacher_corpus import TeacherCorpus, read_pairs
from jaxnmt.distillation.vocabulary_trimming import trim_vocabulary
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.pretrained import check_directions
from jaxnmt.run.setup import read_corpora
from jaxnmt.training import trainer
from jaxnmt.training.distributed import ProcessGroup
from nmtcore import metrics
from nmtcore.inference.translator import Translator
from nmtcore.languages import Direction
from nmtcore.model.config import ModelConfig
from nmtcore.model.directory import WEIGHTS_FILE, Model, ModelMetadata, save_model
from nmtcore.model.weights import initialize_weights
from nmtcore.readers.pairs import Pair
from nmtcore.system.console import log_message

_TIMED_SENTENCE_COUNT = 256


def _initialize_student(
    config: Config, teacher: Translator, direction: Direction, corpora: list[ConfigDict]
) -> Model:
    """Create a student with random weights, and the teacher's vocabulary trimmed to `corpora`."""
    tokenizer, vocabulary = trim_vocabulary(
        teacher.tokenizer, teacher.metadata.model.vocabulary, read_pairs(corpora)
    )
    model_config = ModelConfig.parse(config.model.model_dump() | {"vocabulary": vocabulary})
    metadata = ModelMetadata(directions=(direction,), model=model_config, tokenizer=tokenizer.spec)
    metadata, tokenizer = extend_vocabulary(metadata, tokenizer, read_pairs(corpora))
    return Model(metadata, tokenizer, initialize_weights(metadata.model, config.train.seed))


def _measure_words_per_second(translator: Translator, sources: list[str]) -> float:
    translator.translate(sources)  # Warm-up, which compiles any new shape.
    start_time = time.perf_counter()
    translator.translate(sources)
    return len(" ".join(sources).split()) / (time.perf_counter() - start_time)


def _compare_models(model_directories: dict[str, Path], pairs: list[Pair], target_lang: str) -> str:
    """Return a table of each model's BLEU, size and speed on `pairs`."""
    sources = [source for source, _ in pairs]
    references = [target for _, target in pairs]
    lines = [f"{'':8} {'BLEU':>11} {'MB':>8} {'words/s':>8}"]
    for name, directory in model_directories.items():
        translator = jaxnmt.load(directory).for_target(target_lang)
        hypotheses = [result.text for result in translator.translate(sources)]
        report = metrics.evaluate(hypotheses, references, target_lang)
        speed = _measure_words_per_second(translator, sources[:_TIMED_SENTENCE_COUNT])
        megabytes = (directory / WEIGHTS_FILE).stat().st_size / 1e6
        lines.append(
            f"{name:8} {report['bleu']:5.1f} ± {report['bleu_interval']:3.1f} {megabytes:8.1f} {speed:8,.0f}"
        )
    lines.append(f"On {len(pairs):,} validation pairs, in JAX and float32, with the default search.")
    return "\n".join(lines)


def distill(
    config: Config, texts: TextStore, run: RunDirectory, trim_heap: Callable[[], object] | None = None
) -> str:
    """Train a student, save it to `run.model`, and return a table that compares it with the teacher.

    `trim_heap` is passed to `trainer.train`.
    """
    teacher_directory, has_soft_labels = config.distill.teacher, config.distill.has_soft_labels
    assert teacher_directory
    direction = texts.directions[0]
    source_lang, target_lang = direction
    teacher = jaxnmt.load(teacher_directory).for_target(target_lang)
    check_directions(texts, teacher.metadata)
    cache = run.teacher_cache
    data = prepare_data(texts, teacher.tokenizer, config.data, cache)
    data.require_pairs(config.data)
    teacher_corpus = TeacherCorpus(config, data, teacher, cache.path)
    reference_corpora = teacher_corpus.write_references()
    teacher_corpora = teacher_corpus.write_teacher_translations(reference_corpora)

    if has_soft_labels and teacher.tokenizer.has_two_vocabularies:
        config = config.model_copy(
            update={"model": config.model.model_copy(update={"share_embeddings": False})}
        )
    data_section = config.data.model_dump(include={*CLEANING_KEYS, "temperature"})
    data_section |= {"source_lang": source_lang, "target_lang": target_lang}
    data_section |= teacher_corpus.write_evaluation_sets()
    base_config = config.model_dump() | {"data": data_section}

    def run_stage(stage_run: RunDirectory, overrides: ConfigDict, is_finished: bool = False) -> None:
        stage_config = Config.parse(merge_configs(base_config, overrides))
        # A finished stage is opened too, which rejects a config or corpus that has changed since.
        stage_data = stage_run.start_or_resume(stage_config, read_corpora(stage_config, stage_run.cache))
        if not is_finished:
            trainer.train(stage_config, stage_data, stage_run, ProcessGroup(), None, trim_heap)

    fine_tuning_steps = int(config.train.steps * config.distill.fine_tune)
    first_run = run.stage_one if fine_tuning_steps else run
    untrained_directory = cache.path / "untrained"
    if has_soft_labels and not first_run.has_checkpoints():
        shutil.rmtree(untrained_directory, ignore_errors=True)
        student = _initialize_student(config, teacher, direction, teacher_corpora + reference_corpora)
        save_model(student, untrained_directory)
        del student  # The trainer loads its own copy.
    log_message("Stage one: learning from the teacher")
    is_first_run_finished = first_run is not run and run.has_checkpoints()
    if is_first_run_finished:
        first_run_steps = first_run.read_record().config.train.steps
    else:
        first_run_steps = config.train.steps - fine_tuning_steps
    overrides: ConfigDict = {
        "data": {"corpora": teacher_corpora},
        "adapt": {"init": untrained_directory if has_soft_labels else None},
        "train": {"steps": first_run_steps},
    }
    run_stage(first_run, overrides, is_first_run_finished)
    if fine_tuning_steps:
        log_message("Stage two: fine-tuning on the references")
        overrides = {
            "data": {"corpora": reference_corpora},
            "adapt": {"init": first_run.model},
            "distill": {"teacher": None},
            "optimizer": {
                "learning_rate": config.optimizer.learning_rate / 2,
                "warmup": min(config.optimizer.warmup, fine_tuning_steps // 10),
            },
            "train": {"steps": fine_tuning_steps},
        }
        run_stage(run, overrides)
    (validation_pairs,) = data.get_validation_pairs().values()
    model_directories = {"teacher": teacher_directory, "student": run.model}
    return _compare_models(model_directories, validation_pairs, target_lang)
