"""The training loop. Every host runs all of it, synchronously with the others."""

import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable

import jax
import numpy as np

from jaxnmt.config.schema import Config, TrainConfig
from jaxnmt.data.loader import DataLoader, LoaderPosition, prefetch
from jaxnmt.data.packing import MIN_BUCKET_LENGTH, BatchPacker
from jaxnmt.data.preparation import PreparedData
from jaxnmt.data.vocabulary_extension import extend_embeddings
from jaxnmt.model.params import params_to_weights
from jaxnmt.probe import save_with_probe
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.metrics_log import MetricsLogger
from jaxnmt.run.progress import Progress, Validation
from jaxnmt.run.throughput import ThroughputMeter
from jaxnmt.training.checkpoint import Checkpoints
from jaxnmt.training.distributed import ProcessGroup
from jaxnmt.training.model_selection import select_final_model
from jaxnmt.training.optimizer import compute_learning_rate
from jaxnmt.training.precision import resolve_precision
from jaxnmt.training.sharding import CompiledStep, DeviceMesh, gather_to_host
from jaxnmt.training.signals import defer_signals
from jaxnmt.training.soft_labels import load_or_compute_soft_labels
from jaxnmt.training.step import StepMetrics, TrainState, TrainStep, split_batch
from jaxnmt.training.validation import Validator
from nmtcore.errors import DivergenceError, SignalExit
from nmtcore.model.directory import Model, load_model
from nmtcore.model.weights import Weights, initialize_weights
from nmtcore.system.console import console, create_progress_bar, log_message

_PREFETCH_BATCH_COUNT = 100  # Covers the time that the loader takes to augment and pack its next window.


def train(
    config: Config,
    data: PreparedData,
    run: RunDirectory,
    hosts: ProcessGroup,
    observer: Callable[[Validation], object] | None = None,
    trim_heap: Callable[[], object] | None = None,
) -> Validation:
    """Train or resume, save the weights that validate best to `run.model`, and return their validation.

    `observer` receives each validation but the last, and may end the run by raising an exception.
    `trim_heap` is called whenever no step is in flight, to release free memory.

    Raises DivergenceError if training diverges, and SignalExit after SIGTERM or SIGINT.
    """
    mesh = _build_mesh(config.train)
    model = _build_initial_model(config, run)
    validator = Validator(model, data.get_validation_pairs(), config, hosts)
    general_pairs = data.get_validation_pairs(general=True)
    general_validator = Validator(model, general_pairs, config, hosts) if general_pairs else None
    loader = _build_loader(config, data, run, hosts, model, len(mesh.devices))
    log_message(data.describe(loader.sampling_weights))
    _log_model_summary(model)

    step = TrainStep.from_config(config, model.metadata.model)
    checkpoints = Checkpoints(run.checkpoints)
    state, progress = _restore_state(checkpoints, gather_to_host(step.init_state(model.weights)), hosts)
    state = mesh.shard_state(state)
    logger = MetricsLogger(run, progress.step) if hosts.is_primary else None
    trainer = Trainer(
        config=config,
        hosts=hosts,
        loader=loader,
        train_step=mesh.compile_train_step(step, state),
        train_step_without_consistency=mesh.compile_train_step(step.without_consistency_loss(), state),
        validator=validator,
        checkpoints=checkpoints,
        logger=logger,
        state=state,
        progress=progress,
        observer=observer,
        trim_heap=trim_heap,
    )
    del state  # The trainer replaces its state at every step.
    with contextlib.closing(logger) if logger else contextlib.nullcontext():
        hosts.wait_at_barrier()
        # A student also has adapt.init, but those weights are untrained.
        if config.adapt.init and not config.distill.teacher and not progress.first:
            trainer.validate_initial_model(model.weights, general_validator)
        with defer_signals() as get_signal:
            trainer.run_steps(get_signal)

    last_model = dataclasses.replace(model, weights=trainer.gather_weights())
    final = select_final_model(last_model, progress, checkpoints, validator, config.train)
    if hosts.is_primary:
        save_with_probe(final.model, run.model)
    log_message(f"Saved {final.description} to {run.model}: {final.validation}")
    _log_bleu_change("In-domain", progress.first, final.validation)
    if general_validator:
        general_validation = general_validator(final.model.weights, final.validation.step)
        _log_bleu_change("General", progress.first_general, general_validation)
    return final.validation


def _build_mesh(config: TrainConfig) -> DeviceMesh:
    mesh = DeviceMesh(config.parallelism)
    log_message(f"Devices: {mesh.describe_devices()}; matrix products in {resolve_precision(config)}")
    if warning := mesh.get_unused_gpu_warning():
        log_message(f"Warning: {warning}")
    device_count = len(mesh.devices)
    if device_count > 1 and config.batch_tokens < MIN_BUCKET_LENGTH * device_count:
        log_message(
            f"Warning: some devices are idle, because train.batch_tokens={config.batch_tokens} "
            f"is below {MIN_BUCKET_LENGTH} per device"
        )
    return mesh


def _build_initial_model(config: Config, run: RunDirectory) -> Model:
    """Return the model at step 0. A resumed run needs only its shapes, so it does not read adapt.init."""
    metadata, tokenizer = run.load_metadata()
    if config.adapt.init and not run.has_checkpoints():
        weights = extend_embeddings(load_model(config.adapt.init), metadata.model.vocabulary, tokenizer)
    else:
        weights = initialize_weights(metadata.model, config.train.seed)
    return Model(metadata, tokenizer, weights)


def _build_loader(
    config: Config,
    data: PreparedData,
    run: RunDirectory,
    hosts: ProcessGroup,
    model: Model,
    device_count: int,
) -> DataLoader:
    teacher_labels = None
    if config.distill.has_soft_labels:
        with hosts.primary_first():
            teacher_labels = load_or_compute_soft_labels(config.distill, model, data, run.soft_labels)
    pad_id = model.metadata.model.vocabulary.pad_id
    packer = BatchPacker(
        pad_id, config.train.batch_tokens, config.train.accumulate, device_count, hosts.count, hosts.index
    )
    return DataLoader(data, model.tokenizer, config, packer, teacher_labels)


def _restore_state(
    checkpoints: Checkpoints, initial_state: TrainState, hosts: ProcessGroup
) -> tuple[TrainState, Progress]:
    """Load the checkpoint that the primary host selects, or return `initial_state` if there is none.

    Another host that cannot read that checkpoint fails; it never falls back to an older one.
    """
    with hosts.primary_first():
        restored = checkpoints.load_latest(initial_state) if hosts.is_primary else None
    # Broadcast the primary host's step; -1 means no checkpoint.
    step = int(hosts.all_reduce_sum(np.array(restored[1].step + 1 if restored else 0))) - 1
    if step < 0:
        return initial_state, Progress()
    state, progress = restored or checkpoints.load(step, initial_state)
    if progress.step:
        log_message(f"Resuming from step {progress.step:,}")
    return state, progress


def _log_model_summary(model: Model) -> None:
    parameter_count = sum(weight.size for weight in model.weights.values())
    vocabulary_size = model.metadata.model.vocabulary.target_size
    log_message(f"Model: {parameter_count:,} parameters, {vocabulary_size:,} pieces")
    if characters := model.tokenizer.spec.added_characters:
        log_message(f"Added to the vocabulary: {len(characters):,} characters, {characters[:40]!r}")


def _log_bleu_change(domain: str, before: Validation | None, after: Validation) -> None:
    if before:
        log_message(f"{domain} greedy BLEU: {before.bleu:.1f} before, {after.bleu:.1f} after")


@dataclasses.dataclass(kw_only=True)
class Trainer:
    """Runs training steps, and validates, logs and saves checkpoints at the configured intervals."""

    config: Config
    hosts: ProcessGroup
    loader: DataLoader
    train_step: CompiledStep
    train_step_without_consistency: CompiledStep  # for the epochs before train.consistency_after
    validator: Validator
    checkpoints: Checkpoints
    logger: MetricsLogger | None  # None except on the primary host
    state: TrainState
    progress: Progress  # updated in place
    observer: Callable[[Validation], object] | None = None
    trim_heap: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        self._last_saved_step = self.progress.step
        self._meter = ThroughputMeter()

    @property
    def is_finished(self) -> bool:
        config, progress = self.config.train, self.progress
        is_early_stop = progress.stale_validations >= (config.patience or math.inf)
        return is_early_stop or progress.step >= config.steps

    def gather_weights(self) -> Weights:
        return params_to_weights(gather_to_host(self.state.params))

    def validate_initial_model(self, weights: Weights, general_validator: Validator | None) -> None:
        """Validate the pretrained `weights`, and save them as step 0 and as the best checkpoint."""
        log_message("Validating the starting model")
        progress = self.progress
        progress.first = progress.latest = progress.best = self.validator(weights, 0)
        if general_validator:
            progress.first_general = general_validator(weights, 0)
        self._log_validation(progress.first)
        self._save_checkpoint()

    def run_steps(self, get_signal: Callable[[], int]) -> None:
        """Train until finished. Raises SignalExit if `get_signal` reports a signal on any host first."""
        config, progress = self.config.train, self.progress
        intervals = config.log_every, config.validate_every, config.checkpoint_every, config.steps
        batches = prefetch(self.loader.iterate_batches(progress.cursor), _PREFETCH_BATCH_COUNT)
        in_flight: collections.deque[tuple[StepMetrics, LoaderPosition]] = collections.deque()
        stop_signal = 0
        start_time = time.perf_counter()
        with contextlib.closing(batches), create_progress_bar() as bar:
            if not (console.is_terminal or self.is_finished):  # A log file shows no progress bar.
                log_message(f"Compiling; progress is logged every {config.log_every:,} steps")
            task = bar.add_task("compiling", total=config.steps, completed=progress.step)
            while not self.is_finished and not stop_signal:
                batch, position = next(batches)
                step_index = progress.step + len(in_flight)
                has_consistency = position.epoch >= config.consistency_after
                train_step = self.train_step if has_consistency else self.train_step_without_consistency
                micro_batches = split_batch(batch, config.accumulate)
                self.state, metrics = train_step(self.state, micro_batches, step_index, get_signal())
                in_flight.append((metrics, position))
                # One step stays in flight to keep the devices busy, unless the state is about to be read.
                is_action_due = any((step_index + 1) % interval == 0 for interval in intervals)
                while len(in_flight) > (0 if is_action_due or stop_signal else 1):
                    metrics, progress.cursor = in_flight.popleft()
                    metrics = jax.device_get(metrics)
                    stop_signal = stop_signal or int(metrics.signal_number)
                    self._record_step(metrics, time.perf_counter() - start_time)
                    bar.update(task, completed=progress.step, description=self._format_status())
                    start_time = time.perf_counter()
                if not in_flight:
                    self._run_periodic_actions(is_stopping=bool(stop_signal))
                    start_time = time.perf_counter()
        self.hosts.wait_at_barrier()  # Wait until the primary host has saved the last checkpoint.
        if not self.is_finished:
            log_message(
                f"Stopped at step {progress.step:,}; "
                f"the same command resumes from step {self._last_saved_step:,}"
            )
            raise SignalExit(stop_signal)
        if progress.step < config.steps:
            log_message(
                f"Stopped early at step {progress.step:,}: no new best in {config.patience} validations"
            )

    def _record_step(self, metrics: StepMetrics, seconds: float) -> None:
        progress = self.progress
        progress.record_step(float(metrics.loss), int(metrics.token_count), bool(metrics.is_finite))
        if metrics.is_finite:
            self._meter.record_step(float(metrics.loss), int(metrics.token_count), seconds)
        elif progress.is_diverging:
            raise self._build_divergence_error(
                "many steps have been skipped for a loss or gradient that is not finite"
            )
        else:
            log_message(f"Warning: step {progress.step:,} was skipped: its loss or gradient is not finite")

    def _build_divergence_error(self, reason: str) -> DivergenceError:
        return DivergenceError(
            f"training diverged at step {self.progress.step:,}: {reason}. Lower optimizer.learning_rate, "
            "raise optimizer.warmup or set train.precision=float32, and resume; the checkpoints are intact"
        )

    def _run_periodic_actions(self, is_stopping: bool) -> None:
        config, progress = self.config.train, self.progress
        step = progress.step
        is_validation_step = step % config.validate_every == 0
        validation = None
        if is_validation_step or self.is_finished:
            validation = progress.latest = self.validator(self.gather_weights(), step)
            if not math.isfinite(validation.loss):
                raise self._build_divergence_error(f"the validation loss is {validation.loss}")
            if is_validation_step:
                progress.record_validation(validation, config.select_by)
        if (step % config.log_every == 0 or self.is_finished) and progress.unlogged_tokens:
            self._log_training_metrics()
        if validation:
            self._log_validation(validation)
        is_best = progress.best is not None and progress.best.step == step
        is_checkpoint_due = step % config.checkpoint_every == 0 or is_best or is_stopping or self.is_finished
        # After a skipped step the weights may have diverged, and must not evict good checkpoints.
        is_finite = validation is not None or progress.last_skipped < step
        if is_checkpoint_due and is_finite:
            self._save_checkpoint()
        if self.observer and validation and not self.is_finished:
            self.observer(validation)
        if self.trim_heap:
            self.trim_heap()

    def _save_checkpoint(self) -> None:
        config, progress = self.config.train, self.progress
        state = gather_to_host(self.state)
        self._last_saved_step = progress.step
        if self.hosts.is_primary:
            self.checkpoints.save(state, progress)
            best_validations = progress.best, progress.get_best_validation(config.select_by)
            best_steps = [validation.step for validation in best_validations if validation]
            recent = self.checkpoints.list_recent_steps(config.keep_checkpoints, config.checkpoint_every)
            # The last two always stay, so that there is a fallback if the newest is damaged.
            self.checkpoints.delete_all_except({*recent, *self.checkpoints.list_steps()[-2:], *best_steps})

    def _format_status(self) -> str:
        config, progress = self.config.train, self.progress
        is_before_r_drop = config.consistency > 0 and progress.cursor.epoch < config.consistency_after
        status = self._meter.format_status(config.steps - progress.step, is_lower_bound=is_before_r_drop)
        return f"{status}, {progress.skipped_steps:,} skipped" if progress.skipped_steps else status

    def _log_training_metrics(self) -> None:
        progress, total_steps = self.progress, self.config.train.steps
        if self.logger:
            update_count = progress.step - progress.skipped_steps
            learning_rate = compute_learning_rate(self.config.optimizer, total_steps, update_count - 1)
            self.logger.write(
                progress.step,
                loss=progress.unlogged_loss / progress.unlogged_tokens,
                learning_rate=float(learning_rate),
                epoch=progress.cursor.epoch + 1,
                target_tokens=progress.target_tokens,
                target_tokens_per_second=round(self._meter.pop_throughput(), 1),
                skipped_steps=progress.skipped_steps,
            )
        progress.unlogged_loss, progress.unlogged_tokens = 0.0, 0
        if not console.is_terminal:
            log_message(f"step {progress.step:,}/{total_steps:,}: {self._format_status()}")

    def _log_validation(self, validation: Validation) -> None:
        if self.logger:
            self.logger.write(validation.step, valid_loss=validation.loss, valid_bleu=validation.bleu)
            self.logger.save_learning_curve()
            log_message(f"step {validation.step:,}: {validation}")
