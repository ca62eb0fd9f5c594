"""The directory of a training run: its paths and its lock."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from jaxnmt.config.schema import Config
from jaxnmt.data.disk_cache import DiskCache
from jaxnmt.data.preparation import PreparedData, prepare_data
from jaxnmt.data.text_store import TextStore
from jaxnmt.run.ownership import (
    LOCK_FILE,
    STAGE_ONE_DIRECTORY,
    STORE_DIRECTORY,
    STUDY_FILE,
    TEACHER_CORPUS_DIRECTORY,
    lock_directory,
    read_record,
    reject_foreign_entries,
)
from jaxnmt.run.record import (
    FORMAT_VERSION,
    RunRecord,
    check_resumable,
    compute_input_checksums,
    create_metadata,
    create_record,
    restore_metadata,
)
from nmtcore.errors import UserError
from nmtcore.model.directory import RUN_FILE, ModelMetadata, check_destination
from nmtcore.model.tokenizer import SENTENCEPIECE_FILE, Tokenizer
from nmtcore.system import atomic


class RunDirectory:
    def __init__(self, path: Path, shared_cache: DiskCache | None = None) -> None:
        """`shared_cache` replaces the run's own cache of prepared data, for the trials of a study."""
        self.path = path
        self.record_file = path / RUN_FILE
        self.checkpoints = path / "checkpoints"
        self.cache = shared_cache or DiskCache(path / STORE_DIRECTORY)
        self._is_cache_shared = shared_cache is not None
        self.model = path / "model"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.curve = path / "curve.png"
        self.soft_labels = path / "soft_labels"

    @property
    def stage_one(self) -> "RunDirectory":
        """The nested run of a distillation's first stage."""
        return RunDirectory(self.path / STAGE_ONE_DIRECTORY)

    @functools.cached_property
    def teacher_cache(self) -> DiskCache:
        """The cache of the teacher's corpus. Raises a UserError if this run is not a distillation."""
        if self.exists() and not self.read_record().config.distill.teacher and not self.stage_one.exists():
            raise UserError(
                f"{self.path} is a training run and has no stage of a distillation; choose another --out"
            )
        return DiskCache(self.path / TEACHER_CORPUS_DIRECTORY)

    def has_distillation_results(self) -> bool:
        return self.stage_one.exists() or any(self.path.glob(f"{TEACHER_CORPUS_DIRECTORY}/translations-*"))

    def exists(self) -> bool:
        return self.record_file.exists()

    def has_checkpoints(self) -> bool:
        return any(path.name.isdecimal() for path in self.checkpoints.glob("*"))

    def check_ownership(self) -> None:
        """Raise a UserError unless this is a jaxnmt run, or holds nothing that a run would overwrite."""
        outputs = (self.checkpoints, self.model, self.metrics, self.tensorboard, self.curve, self.soft_labels)
        names = [STUDY_FILE, *(path.name for path in outputs), SENTENCEPIECE_FILE, LOCK_FILE]
        names += [STORE_DIRECTORY, TEACHER_CORPUS_DIRECTORY, STAGE_ONE_DIRECTORY]
        reject_foreign_entries(self.path, names, "training run", self.record_file)
        if self.exists():
            self.read_record()
        elif self.stage_one.path.exists():
            self.stage_one.check_ownership()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Create and lock the directory. Raises DirectoryLockedError if another process holds the lock."""
        self.check_ownership()
        with lock_directory(
            self.path, lambda: self.exists() or self.has_distillation_results(), blocking=False
        ):
            yield

    def read_record(self) -> RunRecord:
        if not self.exists():
            raise UserError(f"{self.path} is not a training run: it has no {self.record_file.name}")
        return read_record(self.record_file, RunRecord, FORMAT_VERSION)

    def write_record(self, record: RunRecord) -> None:
        atomic.write_bytes(self.record_file, (record.model_dump_json(indent=2) + "\n").encode())

    def remove_stored_credentials(self) -> None:
        """Rewrite a run.json that holds `tune.storage`, which is no longer serialised."""
        if self.exists() and (record := self.read_record()).config.tune.storage:
            self.write_record(record)

    def load_metadata(self) -> tuple[ModelMetadata, Tokenizer]:
        return restore_metadata(self.read_record(), self.path)

    def start_or_resume(self, config: Config, texts: TextStore) -> PreparedData:
        """Prepare the data, and write run.json and the tokenizer.

        Raises a UserError if the directory holds a run that `config` and `texts` cannot resume.
        """
        self.check_ownership()
        input_checksums = compute_input_checksums(config, texts)
        check_destination(self.model)
        if self.exists() and self.has_checkpoints():
            check_resumable(self.read_record(), config, texts, input_checksums, self.path)
            metadata, tokenizer = self.load_metadata()
        elif self.model.exists():
            raise UserError(
                f"{self.path} holds a model but no checkpoint to resume from; choose another --out"
            )
        else:  # There is no checkpoint yet, so any setting may change.
            metadata, tokenizer = create_metadata(config, texts, self.cache)
            recorded_names = self.read_record().tokenizer.file_names if self.exists() else ()
            new_names = [name for name in tokenizer.files if name not in recorded_names]
            reject_foreign_entries(self.path, new_names, "training run with this tokenizer")
        data = prepare_data(texts, tokenizer, config.data, self.cache)
        data.require_pairs(config.data)
        self.write_record(create_record(config, metadata, tokenizer, input_checksums))
        for name, content in tokenizer.files.items():
            atomic.write_bytes(self.path / name, content)
        if not self._is_cache_shared:
            self.cache.remove_unused()
        return data
