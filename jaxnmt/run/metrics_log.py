"""Writes a run's metrics to metrics.jsonl and TensorBoard."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.summary import Writer
from tensorboard.util.tensor_util import make_ndarray

from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.plots import plot_learning_curve
from nmtcore.errors import report_damaged_file
from nmtcore.system import atomic


def read_metrics(path: Path) -> list[dict[str, Any]]:
    rows = []
    lines = path.read_bytes().splitlines() if path.exists() else []
    for line_number, line in enumerate(lines, 1):
        with report_damaged_file(f"line {line_number} of {path}", "delete that line, or move the file away"):
            try:
                row = json.loads(line)
            except ValueError:
                if line_number == len(lines) or not line.strip():  # SIGKILL can truncate the last line.
                    continue
                raise
            if not (
                isinstance(row, dict)
                and "step" in row
                and all(isinstance(value, int | float) for value in row.values())
            ):
                raise ValueError('expected a JSON object of numbers with the key "step"')
        rows.append(row)
    return rows


def _is_copy_of_rows(event_file: Path, rows: list[dict[str, Any]]) -> bool:
    """Whether `event_file` holds only scalars of `rows`. A file name does not identify its writer."""
    scalars = {(row["step"], name): np.float32(value) for row in rows for name, value in row.items()}
    scalar_count = 0
    for event in LegacyEventFileLoader(str(event_file)).Load():
        if event.WhichOneof("what") not in ("file_version", "summary"):
            return False
        for value in event.summary.value:
            expected = scalars.get((event.step, value.tag))
            if expected is None or not value.HasField("tensor"):
                return False
            if make_ndarray(value.tensor).tobytes() != expected.tobytes():
                return False
            scalar_count += 1
    return scalar_count > 0


class MetricsLogger:
    def __init__(self, run: RunDirectory, step: int) -> None:
        """Open the log, and drop the rows after `step`: a resumed run repeats those steps."""
        self._run = run
        stored_rows = read_metrics(run.metrics)
        for event_file in run.tensorboard.glob("events.out.tfevents.*"):
            if event_file.is_file() and _is_copy_of_rows(event_file, stored_rows):
                event_file.unlink()
        self.rows = [row for row in stored_rows if row["step"] <= step]
        atomic.write_bytes(run.metrics, "".join(json.dumps(row) + "\n" for row in self.rows).encode())
        self._writer = Writer(str(run.tensorboard))  # Not tensorboardX, which imports Torch.
        self._write_to_tensorboard(self.rows)

    def write(self, step: int, **metrics: float) -> None:
        self.rows.append({"step": step, **metrics})
        with self._run.metrics.open("a") as file:
            file.write(json.dumps(self.rows[-1]) + "\n")
        self._write_to_tensorboard(self.rows[-1:])

    def _write_to_tensorboard(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            for name in row.keys() - {"step"}:
                self._writer.add_scalar(name, row[name], row["step"])
        self._writer.flush()

    def save_learning_curve(self) -> None:
        plot_learning_curve(self.rows, self._run.curve)

    def close(self) -> None:
        self._writer.close()
