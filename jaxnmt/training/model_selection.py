"""Selects or averages checkpoints to make a model: at the end of a run, and for `jaxnmt convert`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxnmt.config.schema import TrainConfig
from jaxnmt.probe import save_with_probe
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.progress import Progress, Validation
from jaxnmt.training.checkpoint import Checkpoints, DamagedCheckpointError
from nmtcore.errors import UserError
from nmtcore.model.directory import Model, check_destination
from nmtcore.model.weights import Weights, average_weights
from nmtcore.system.console import log_message


class Candidate(NamedTuple):
    description: str
    validation: Validation
    model: Model


def _select_steps_to_average(steps: list[int], count: int, interval: int) -> list[int]:
    """Select up to `count` of the sorted `steps`: the newest, and consecutive multiples of `interval`.

    That excludes the starting model (step 0), an old best, and a checkpoint saved by an interruption.
    """
    selected_steps = steps[-1:]
    while len(selected_steps) < count:
        previous_step = (selected_steps[0] - 1) // interval * interval
        if previous_step <= 0 or previous_step not in steps:
            break
        selected_steps.insert(0, previous_step)
    return selected_steps


def select_final_model(
    last_model: Model,
    progress: Progress,
    checkpoints: Checkpoints,
    validate: Callable[[Weights, int], Validation],
    config: TrainConfig,
) -> Candidate:
    """Return whichever validates best: `last_model`, the best checkpoint, or the checkpoint average."""
    last_step, best, model_config = progress.step, progress.best, last_model.metadata.model
    last_validation = progress.latest
    if last_validation is None or last_validation.step != last_step:
        last_validation = validate(last_model.weights, last_step)
    candidates = [Candidate(f"step {last_step:,}", last_validation, last_model)]

    def add_candidate(description: str, validation: Validation, weights: Weights) -> None:
        model = dataclasses.replace(last_model, weights=weights)
        candidates.append(Candidate(description, validation, model))

    try:
        if best and best.step != last_step and best.step in checkpoints.list_steps():
            description = f"step {best.step:,}" if best.step else "the starting model"
            add_candidate(description, best, checkpoints.load_weights(best.step, model_config))
        steps = _select_steps_to_average(checkpoints.list_steps(), config.average, config.checkpoint_every)
        if len(steps) > 1:
            mean_weights = average_weights(checkpoints.load_weights(step, model_config) for step in steps)
            add_candidate(f"the mean of steps {steps}", validate(mean_weights, last_step), mean_weights)
    except DamagedCheckpointError as error:
        if progress.first and error.step == 0:  # Every other candidate may be worse than the starting model.
            raise
        log_message(f"Warning: {error}")
    return max(candidates, key=lambda candidate: candidate.validation.get_sort_key(config.select_by))


def _select_steps_to_convert(
    run: RunDirectory, checkpoints: Checkpoints, available_steps: list[int], use_best: bool, count: int
) -> list[int]:
    config = run.read_record().config.train
    if use_best:
        validation = checkpoints.load_progress(available_steps[-1]).get_best_validation(config.select_by)
        if validation is None:
            raise UserError(f"{run.path} has not been validated yet, so it has no best checkpoint")
        return [validation.step]
    steps = _select_steps_to_average(available_steps, count, config.checkpoint_every)
    if len(steps) < count:
        raise UserError(
            f"cannot average {count} checkpoints: of {available_steps} in {run.path}, only {steps} are "
            f"trained and consecutive at train.checkpoint_every={config.checkpoint_every}; "
            f"give --average {len(steps)}"
        )
    return steps


def convert_checkpoint(
    run: RunDirectory,
    output_directory: Path,
    step: int | None = None,
    use_best: bool = False,
    average_count: int | None = None,
) -> list[int]:
    """Write a model directory with its parity probe, and return the steps that it was made from.

    The weights are those of `step`, of the best checkpoint, or the mean of the last `average_count`
    checkpoints. The default is the newest readable checkpoint.
    """
    if sum([step is not None, use_best, average_count is not None]) > 1:
        raise UserError("give only one of --step, --best and --average")
    check_destination(output_directory)
    metadata, tokenizer = run.load_metadata()
    checkpoints = Checkpoints(run.checkpoints)
    available_steps = checkpoints.list_steps()
    while available_steps:
        try:
            if step is None:
                steps = _select_steps_to_convert(
                    run, checkpoints, available_steps, use_best, average_count or 1
                )
            else:
                steps = [step]
            weights = average_weights(
                checkpoints.load_weights(saved_step, metadata.model) for saved_step in steps
            )
        except DamagedCheckpointError as error:
            if step is not None or error.step != available_steps[-1]:
                raise
            log_message(f"Warning: {error}")
            available_steps.pop()
            continue
        save_with_probe(Model(metadata, tokenizer, weights), output_directory)
        return steps
    raise UserError(f"{run.path} has no complete checkpoint yet")
