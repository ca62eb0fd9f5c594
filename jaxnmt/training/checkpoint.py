"""Checkpoints, in one directory per step. Every call to Orbax is in this file."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from jaxnmt.model.params import params_to_weights
from jaxnmt.run.progress import Progress
from jaxnmt.training.step import TrainState
from nmtcore.errors import UserError
from nmtcore.model.config import ModelConfig
from nmtcore.model.weights import Weights, check_weights
from nmtcore.system.console import log_message


def _summarize_error(error: Exception) -> str:
    first_line, _, _ = str(error).partition("\n")
    return f"{first_line:.160}" or type(error).__name__


class DamagedCheckpointError(UserError):
    def __init__(self, step: int, directory: Path, cause: Exception) -> None:
        super().__init__(f"checkpoint {step} in {directory} is damaged ({_summarize_error(cause)})")
        self.step = step


class Checkpoints:
    """Saves, lists, loads and deletes the checkpoints in `directory`."""

    # Orbax's CheckpointManager would not shorten this class: it does not fall back from a damaged step,
    # leaves a failed save on disk, deletes a step in place, and caches its list of steps, which goes stale
    # on every host but the writer.
    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        # Each host reads unsharded arrays independently, so Orbax must not synchronise the hosts.
        host_index = jax.process_index()
        options = ocp.options.MultiprocessingOptions(primary_host=host_index, active_processes={host_index})
        array_handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
        json_handler = ocp.JsonCheckpointHandler(multiprocessing_options=options)
        handler = ocp.CompositeCheckpointHandler(
            composite_options=ocp.CompositeOptions(multiprocessing_options=options),
            handler_registry=ocp.handlers.create_default_handler_registry(
                params=array_handler, optimizer=array_handler, progress=json_handler
            ),
        )
        self._checkpointer = ocp.Checkpointer(handler, multiprocessing_options=options)

    def list_steps(self) -> list[int]:
        """List the saved steps in ascending order. An incomplete checkpoint has a temporary name."""
        return sorted(int(path.name) for path in self.directory.glob("*") if path.name.isdecimal())

    def list_recent_steps(self, count: int, interval: int) -> list[int]:
        """List up to `count` steps: the newest, and the latest multiples of `interval` before it."""
        *earlier_steps, newest_step = self.list_steps()
        return [*(step for step in earlier_steps if step % interval == 0), newest_step][-count:]

    def save(self, state: TrainState, progress: Progress) -> None:
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(state.params),
            optimizer=ocp.args.StandardSave(state.optimizer),
            progress=ocp.args.JsonSave(progress.to_json()),
        )
        try:
            self._checkpointer.save(self.directory / str(progress.step), items)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            self._delete_temporary_directories()
            raise UserError(
                f"checkpoint {progress.step} could not be saved in {self.directory} "
                f"({_summarize_error(error)}). "
                "Earlier checkpoints are intact: free disk space, then run the same command to resume"
            ) from None

    def delete_all_except(self, retained_steps: set[int]) -> None:
        for step in set(self.list_steps()) - retained_steps:
            # Renamed first, so that SIGKILL cannot leave a partial checkpoint under a step's name.
            (self.directory / str(step)).rename(self.directory / f"{step}.old-tmp")
        self._delete_temporary_directories()

    def _delete_temporary_directories(self) -> None:
        for path in self.directory.glob("[0-9]*.*-tmp*"):
            shutil.rmtree(path, ignore_errors=True)  # A failed save may still be writing there.

    @contextlib.contextmanager
    def _open_step(self, step: int) -> Iterator[Path]:
        """Yield the directory of `step`, and turn a failure to read it into DamagedCheckpointError."""
        if step not in self.list_steps():
            raise UserError(f"{self.directory} has no checkpoint {step}; it has {self.list_steps()}")
        try:
            yield self.directory / str(step)
        except (UserError, MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax raises many types, including the bare Exception.
            raise DamagedCheckpointError(step, self.directory, error) from None

    def _load_arrays(self, step: int, item_name: str, template: Any) -> Any:
        with self._open_step(step) as path:
            items = ocp.args.Composite(**{item_name: ocp.args.StandardRestore(template)})
            return self._checkpointer.restore(path, items)[item_name]

    def load_progress(self, step: int) -> Progress:
        with self._open_step(step) as path:
            items = ocp.args.Composite(progress=ocp.args.JsonRestore())
            return Progress.from_json(self._checkpointer.restore(path, items)["progress"], path)

    def load_weights(self, step: int, config: ModelConfig) -> Weights:
        """Load the model weights of `step`, and check their names and shapes against `config`."""
        self.load_progress(step)  # Checks the format version.
        weights = params_to_weights(self._load_arrays(step, "params", None))
        check_weights(weights, config, self.directory / str(step))
        return weights

    def load(self, step: int, template: TrainState) -> tuple[TrainState, Progress]:
        """Load `step` as NumPy arrays with the tree structure of `template`."""
        progress = self.load_progress(step)
        params = self._load_arrays(step, "params", template.params)
        optimizer_state = self._load_arrays(step, "optimizer", template.optimizer)
        return TrainState(params, optimizer_state), progress

    def load_latest(self, template: TrainState) -> tuple[TrainState, Progress] | None:
        """Load the newest readable checkpoint, and rename newer ones to STEP.damaged.

        Returns None if there is no checkpoint.
        """
        self._delete_temporary_directories()
        damaged_steps = []
        for step in reversed(self.list_steps()):
            try:
                state, progress = self.load(step, template)
            except DamagedCheckpointError as error:
                log_message(f"Warning: {error}")
                damaged_steps.append(step)
                continue
            for damaged_step in damaged_steps:
                shutil.move(self.directory / str(damaged_step), self.directory / f"{damaged_step}.damaged")
            return state, progress
        if damaged_steps:
            raise UserError(
                f"no checkpoint in {self.directory} can be read; move them elsewhere to restart from step 0"
            )
        return None
