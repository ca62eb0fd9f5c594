"""An Optuna study of a config. Each trial has a run directory, which its worker locks while training."""

import collections
import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import optuna
import yaml
from optuna.trial import TrialState

from jaxnmt.config.data_schema import ROLES
from jaxnmt.config.overrides import ConfigDict, apply_overrides, merge_configs, parse_overrides
from jaxnmt.config.schema import Config
from jaxnmt.config.task_schema import Range
from jaxnmt.data.disk_cache import DiskCache
from jaxnmt.data.preparation import PreparedData
from jaxnmt.data.text_store import TextStore
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.ownership import (
    LOCK_FILE,
    STAGE_ONE_DIRECTORY,
    STORE_DIRECTORY,
    STUDY_FILE,
    DirectoryLockedError,
    lock_directory,
    parse_record,
    read_record,
    reject_foreign_entries,
)
from jaxnmt.run.pretrained import DROPOUT_KEYS, check_architecture
from jaxnmt.run.record import flatten_config
from jaxnmt.run.setup import resolve_config_and_texts
from jaxnmt.tuning.plots import plot_history, plot_importances
from nmtcore.errors import UserError
from nmtcore.languages import canonicalize_language
from nmtcore.model.directory import RUN_FILE, compute_weights_checksum, load_metadata_and_tokenizer
from nmtcore.settings import Settings, find_nearest_key
from nmtcore.system import atomic

FORMAT_VERSION = 1
_SAMPLER_STARTUP_TRIALS = 5  # sampled at random before TPE starts
_PRUNER_STARTUP_TRIALS = 3  # completed before pruning starts
# Trials that differ in these keys have incomparable scores. The corpus mixing keys are the exception.
_FIXED_KEY_PREFIXES = ("data.", "tune.", "distill.", "adapt.init", "train.select_by")
_MIXING_KEYS = ("data.temperature", "data.general_share")
_DATABASE_FILE = "study.db"
_OUTPUT_NAMES = (
    "trials",
    "best.yaml",
    "history.png",
    "importance.png",
    _DATABASE_FILE,
    STORE_DIRECTORY,
    LOCK_FILE,
)


class StudyRecord(Settings):
    """The contents of study.json."""

    format_version: int = FORMAT_VERSION
    name: str
    settings: dict[str, Any]  # dotted config keys, and checksums


class Trial(NamedTuple):
    optuna: optuna.Trial
    run: RunDirectory


def format_hyperparameters(hyperparameters: dict[str, Any]) -> str:
    return " ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in hyperparameters.items()
    )


def _check_search_space(config: Config) -> None:
    settings = flatten_config(config)
    for key in config.tune.space:
        if key not in settings:
            raise UserError(
                f"tune.space has the unknown key '{key}'; did you mean '{find_nearest_key(key, settings)}'?"
            )
        if key.startswith(_FIXED_KEY_PREFIXES) and key not in _MIXING_KEYS:
            raise UserError(f"tune.space cannot contain {key}: the trials' scores would not be comparable")


def _collect_fixed_settings(config: Config, texts: TextStore) -> ConfigDict:
    """Return the config values and checksums that must not change when a study resumes."""
    settings = flatten_config(config, mode="json") | {
        f"the {role} corpus": texts.compute_checksum(role) for role in ROLES
    }
    settings["the starting model"] = config.adapt.init and compute_weights_checksum(config.adapt.init)
    settings["tune.storage"] = bool(config.tune.storage)  # The URL may contain a password.
    del settings["tune.trials"]
    return settings


def _restore_config(record: StudyRecord, path: Path) -> Config:
    values: ConfigDict = {}
    for key, value in record.settings.items():
        section, _, name = key.partition(".")
        if name and key != "tune.storage":
            values.setdefault(section, {})[name] = value
    return parse_record(values, Config, path)


def _open_storage(url: str, remedy: str) -> optuna.storages.RDBStorage:
    try:
        return optuna.storages.RDBStorage(url)
    except Exception as error:  # The URL's parser and the drivers raise many types, which may quote the URL.
        raise UserError(f"the study's database cannot be opened ({type(error).__name__}); {remedy}") from None


class Study:
    """Creates or opens the study in `directory`. Several worker processes may open it concurrently."""

    def __init__(self, directory: Path, recipe: str | None, overrides: ConfigDict) -> None:
        self.directory = directory.absolute()
        self._record_file = self.directory / STUDY_FILE
        self._cache = DiskCache(self.directory / STORE_DIRECTORY)
        self._check_ownership()
        self._lock = filelock.FileLock(self.directory / LOCK_FILE)
        with lock_directory(self.directory, self._record_file.exists, blocking=True):
            record = self._read_record()
            stored_config = _restore_config(record, self._record_file) if record else None
            self.config, self._texts = resolve_config_and_texts(
                recipe, overrides, self._cache, stored=stored_config
            )
            if self.config.distill.teacher:
                raise UserError("tune does not support distillation; unset distill.teacher")
            _check_search_space(self.config)
            # An invalid URL must leave no record, and the default database must be created after the record.
            url = self.config.tune.storage
            database = self.directory / _DATABASE_FILE
            storage = _open_storage(url, "check tune.storage") if url else None
            record = self._check_record(record)
            self._storage = storage or _open_storage(
                f"sqlite:///{database}", f"restore {database} from a backup, or choose another --out"
            )
            for path in self.directory.glob(f"trials/*/{RUN_FILE}"):
                with contextlib.suppress(UserError):  # Ignore a finished trial's damaged record.
                    RunDirectory(path.parent).remove_stored_credentials()
            self._study = optuna.create_study(
                storage=self._storage,
                study_name=record.name,
                direction="maximize",
                sampler=optuna.samplers.TPESampler(
                    n_startup_trials=_SAMPLER_STARTUP_TRIALS, constant_liar=True
                ),
                pruner=optuna.pruners.MedianPruner(_PRUNER_STARTUP_TRIALS),
                load_if_exists=True,
            )

    def _read_record(self) -> StudyRecord | None:
        exists = self._record_file.exists()
        return read_record(self._record_file, StudyRecord, FORMAT_VERSION) if exists else None

    def _check_ownership(self) -> None:
        run_records = (RUN_FILE, f"{STAGE_ONE_DIRECTORY}/{RUN_FILE}")
        reject_foreign_entries(self.directory, (*run_records, *_OUTPUT_NAMES), "study", self._record_file)
        if record := self._read_record():
            _restore_config(record, self._record_file)

    def _check_record(self, record: StudyRecord | None) -> StudyRecord:
        """Check `record` against the current config, or write a new record if it is None."""
        settings = _collect_fixed_settings(self.config, self._texts)
        if record is None:
            record = StudyRecord(name=f"jaxnmt-{uuid.uuid4()}", settings=settings)
            atomic.write_bytes(self._record_file, record.model_dump_json(indent=2).encode())
        if record.settings != settings:
            record = self._migrate_language_codes(record, settings)
        if changed_keys := [key for key, value in record.settings.items() if settings.get(key) != value]:
            raise UserError(
                f"the study in {self.directory} cannot resume, because this has changed: "
                f"{', '.join(changed_keys)}. Revert the change, or choose another --out"
            )
        return record

    def _migrate_language_codes(self, record: StudyRecord, settings: ConfigDict) -> StudyRecord:
        """Rewrite a record that differs from `settings` only in spelling `de` as `deu`, as its trials do."""
        if not (first_trial := self._get_run(0)).exists():
            return record
        migrated = dict(record.settings)
        directions = first_trial.read_record().directions
        for role in ROLES:
            if migrated.get(key := f"the {role} corpus") == self._texts.compute_checksum(role, directions):
                migrated[key] = settings[key]
        for key in ("data.source_lang", "data.target_lang"):
            if migrated.get(key) and canonicalize_language(migrated[key]) == settings[key]:
                migrated[key] = settings[key]
        if migrated != record.settings:
            record = record.model_copy(update={"settings": migrated})
            atomic.write_bytes(self._record_file, record.model_dump_json(indent=2).encode())
        return record

    def _get_run(self, trial_number: int) -> RunDirectory:
        return RunDirectory(self.directory / "trials" / str(trial_number), self._cache)

    def _claim_trial(self, locks: contextlib.ExitStack) -> Trial | None:
        """Lock a trial whose worker was killed, or else a new one. Returns None if no trial remains."""
        for running_trial in self._study.get_trials(states=[TrialState.RUNNING]):
            with contextlib.suppress(DirectoryLockedError):  # Another worker is training it.
                locks.enter_context(self._get_run(running_trial.number).lock())
                study_id = self._storage.get_study_id_from_name(self._study.study_name)
                trial_id = self._storage.get_trial_id_from_study_id_trial_number(
                    study_id, running_trial.number
                )
                return Trial(optuna.Trial(self._study, trial_id), self._get_run(running_trial.number))
        if len(self._study.trials) >= self.config.tune.trials:
            return None
        trial = self._study.ask()
        locks.enter_context(self._get_run(trial.number).lock())
        return Trial(trial, self._get_run(trial.number))

    def claim_trials(self) -> Iterator[Trial]:
        """Yield this worker's trials. Each stays locked until the next is requested."""
        while True:
            with contextlib.ExitStack() as locks:
                with self._lock:
                    trial = self._claim_trial(locks)
                if trial is None:
                    return
                yield trial

    def suggest_hyperparameters(self, trial: Trial) -> dict[str, Any]:
        """Sample a value for each key of tune.space. A resumed trial keeps its values."""
        for key, values in self.config.tune.space.items():
            section, _, name = key.partition(".")
            if not isinstance(values, Range):
                trial.optuna.suggest_categorical(key, values)
            elif type(getattr(self.config, section)).model_fields[name].annotation in (int, int | None):
                trial.optuna.suggest_int(key, round(values.low), round(values.high), log=values.log)
            else:
                trial.optuna.suggest_float(key, values.low, values.high, log=values.log)
        return trial.optuna.params

    def build_config(self, hyperparameters: dict[str, Any]) -> Config:
        overrides = parse_overrides(f"{key}={value}" for key, value in hyperparameters.items())
        config = apply_overrides(self.config.model_dump(), overrides)
        if config.adapt.init:
            check_architecture(config.model, load_metadata_and_tokenizer(config.adapt.init)[0])
        return config

    def start_or_resume(self, trial: Trial, config: Config) -> PreparedData:
        with self._lock:  # The trials share one data cache, which only one worker may write at a time.
            return trial.run.start_or_resume(config, self._texts)

    def finish_trial(self, trial: Trial, state: TrialState, value: float | None = None) -> None:
        self._study.tell(trial.optuna, value, state)
        shutil.rmtree(trial.run.checkpoints, ignore_errors=True)
        self._write_results()

    def _write_results(self) -> None:
        if not self._study.get_trials(states=[TrialState.COMPLETE]):
            return
        with self._lock:
            config = self.build_config(self._study.best_params)
            recipe = config.model_dump(mode="json", exclude={"tune"}, exclude_defaults=True)
            # If omitted, the dropout rates would default to those of adapt.init.
            recipe = merge_configs(recipe, {"model": config.model.model_dump(include=DROPOUT_KEYS)})
            atomic.write_bytes(self.directory / "best.yaml", yaml.safe_dump(recipe, sort_keys=False).encode())
            plot_history(self._study, config.train.select_by, self.directory / "history.png")
            plot_importances(self._study, self.directory / "importance.png")

    def report_results(self) -> str:
        """Write best.yaml and the plots, and return a summary of the trials."""
        self._write_results()  # A worker may have been killed before it wrote them.
        states = collections.Counter(trial.state for trial in self._study.trials)
        counts = ", ".join(f"{count} {state.name.lower()}" for state, count in sorted(states.items()))
        if not states[TrialState.COMPLETE]:
            if states[TrialState.RUNNING]:
                return f"Trials: {counts}"
            raise UserError(f"no trial completed ({counts}); change tune.space, and choose another --out")
        best = self._study.best_trial
        return (
            f"Trials: {counts}. The best is {best.number}, with {format_hyperparameters(best.params)}.\n"
            f"Its model is {self._get_run(best.number).model}, and its recipe {self.directory / 'best.yaml'}"
        )
