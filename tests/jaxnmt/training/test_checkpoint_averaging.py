"""Which checkpoints `convert --average` and the trainer average."""

import json
import shutil

import pytest

from jaxnmt.config.schema import TrainConfig
from jaxnmt.run.progress import Progress, Validation
from jaxnmt.training import model_selection
from jaxnmt.training.checkpoint import Checkpoints
from nmtcore.model.directory import load_model
from tests.support.processes import ROOT

STORED_RUN = ROOT / "tests/format_1/run"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([4, 8, 12, 16], [8, 12, 16]),
        ([4, 12, 16], [12, 16]),  # an old best
        ([0, 4, 8], [4, 8]),  # the starting model
        ([8, 12, 14, 16], [8, 12, 16]),  # an interruption
        ([8, 12, 16, 18], [12, 16, 18]),
    ],
)
def test_only_consecutive_trained_checkpoints_are_averaged(command, monkeypatch, tmp_path, steps, expected):
    run = shutil.copytree(STORED_RUN, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    record = json.loads((run / "run.json").read_bytes())
    record["config"]["train"]["checkpoint_every"] = 4
    (run / "run.json").write_text(json.dumps(record))
    for step in steps:
        (run / "checkpoints" / str(step)).mkdir(parents=True)
    model, loaded_steps = load_model(run / "model"), []

    def load_weights(_, step, config):
        loaded_steps.append(step)
        return model.weights

    monkeypatch.setattr(Checkpoints, "load_weights", load_weights)
    monkeypatch.setattr(model_selection, "save_with_probe", lambda *_: None)

    arguments = ["jaxnmt", "convert", run, "--out", tmp_path / "model", "--average"]
    if len(expected) < 3:
        command(*arguments, 3).assert_usage_error("cannot average 3", f"only {expected}")
    command(*arguments, len(expected)).assert_success()
    assert loaded_steps == expected

    loaded_steps.clear()
    progress = Progress(step=steps[-1])
    config = TrainConfig(average=3, checkpoint_every=4)
    model_selection.select_final_model(
        model, progress, Checkpoints(run / "checkpoints"), lambda _, step: Validation(step, 1, 1), config
    )
    assert loaded_steps == expected
