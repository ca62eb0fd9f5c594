"""`jaxnmt tune`. Most tests replace the trainer with a stub, so that many trials run quickly."""

import math

import optuna
import pytest
from optuna.trial import TrialState

from jaxnmt.config.overrides import apply_overrides, parse_overrides
from jaxnmt.config.recipes import read_recipe
from jaxnmt.config.schema import Config
from jaxnmt.config.task_schema import Range
from jaxnmt.data.demo_grammar import generate_demo_splits
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.progress import Validation
from jaxnmt.training import trainer
from nmtcore.errors import DivergenceError
from nmtcore.model.directory import load_model
from tests.support.builders import write_pairs


class SimulatedKill(BaseException):
    """Simulates the death of a worker: the command does not catch it."""


def load_trials(directory):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{directory / 'study.db'}").trials


@pytest.fixture
def trainer_calls(monkeypatch):
    """Stub the trainer, and return the list of (trial number, config) that it is called with.

    Trial 3 diverges, 4 validates at BLEU 0, and 5 is killed once. Learning rates near 0.01 score best.
    """
    calls = []

    def train(config, data, run, hosts, observer, trim_heap):
        trial_number = int(run.path.name)
        calls.append((trial_number, config))
        if trial_number == 3:
            raise DivergenceError("training diverged at step 7")
        if trial_number == 5 and [call[0] for call in calls].count(5) == 1:
            raise SimulatedKill
        observer(Validation(4, 1.0, 0.0 if trial_number == 4 else 10.0 + trial_number))
        return Validation(8, 1.0, 30 - abs(math.log(config.optimizer.learning_rate / 0.01)))

    monkeypatch.setattr(trainer, "train", train)
    return calls


def test_a_study_prunes_resumes_after_a_kill_and_writes_the_best_recipe(
    command, trainer_calls, tiny_run_arguments, tmp_path
):
    arguments = ["tune", "--out", tmp_path, *tiny_run_arguments, "--trials", 8]
    with pytest.raises(SimulatedKill):
        command("jaxnmt", *arguments)
    trials_before_resume = load_trials(tmp_path)
    with RunDirectory(tmp_path / "trials/5").lock():  # Other workers skip a locked trial.
        assert "1 running" in command("jaxnmt", *arguments[:-1], 7).assert_success().out
    assert "6 complete, 2 pruned" in command("jaxnmt", *arguments).assert_success().out

    trials = load_trials(tmp_path)
    assert trials[:5] == trials_before_resume[:5]
    assert [trial_number for trial_number, _ in trainer_calls] == [0, 1, 2, 3, 4, 5, 6, 5, 7]
    assert trainer_calls[5] == trainer_calls[7]
    assert [trial.number for trial in trials if trial.state == TrialState.PRUNED] == [3, 4]
    best = max(
        (trial for trial in trials if trial.state == TrialState.COMPLETE), key=lambda trial: trial.value
    )
    best_config = apply_overrides(read_recipe(str(tmp_path / "best.yaml")), {})
    assert best_config.model_dump(exclude={"tune"}) == dict(trainer_calls)[best.number].model_dump(
        exclude={"tune"}
    )
    assert all(
        (tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("history.png", "importance.png")
    )
    assert len(list(tmp_path.glob("**/tokens-*"))) == 1
    command("jaxnmt", *arguments, "train.steps=30").assert_usage_error("train.steps")


def test_resuming_rejects_a_changed_corpus(command, trainer_calls, tmp_path):
    arguments = ["tune", "--out", tmp_path / "study", "--trials", 1]
    for pair_count in (50, 60):
        files = write_pairs(tmp_path, generate_demo_splits()["train"][:pair_count])
        result = command("jaxnmt", *arguments, "--source", files["source"], "--target", files["target"])
    result.assert_usage_error("the train corpus")


def test_a_real_trial_saves_its_model_and_reports_intermediate_values(command, tiny_run_arguments, tmp_path):
    command(
        "jaxnmt", "tune", "--out", tmp_path, *tiny_run_arguments, "train.steps=8", "--trials", 1
    ).assert_success()
    (trial,) = load_trials(tmp_path)
    assert trial.state == TrialState.COMPLETE and list(trial.intermediate_values) == [4]
    assert load_model(tmp_path / "trials/0/model").metadata.model.dropout == trial.params["model.dropout"]


def test_recipes_replace_the_default_search_space_and_overrides_edit_it():
    assert Config(data={"dataset": "demo"}).tune.space == {
        "optimizer.learning_rate": Range(low=1e-5, high=1e-3, log=True),
        "optimizer.warmup": Range(low=2000, high=8000),
        "model.dropout": Range(low=0.1, high=0.3),
    }
    overrides = [
        "tune.space.optimizer.warmup.high=50",
        "tune.space.model.heads=2,4",
        "tune.space.optimizer.learning_rate=null",
    ]
    assert apply_overrides(read_recipe("demo"), parse_overrides(overrides)).tune.space == {
        "optimizer.warmup": Range(low=10, high=50),
        "model.heads": ("2", "4"),
    }


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("tune.space.model.dropuot=0,0.1", "did you mean 'model.dropout'"),
        ("tune.space.optimizer.warmup.low=500", "low must be below high"),
        ("tune.space.data.hold_out=5,9", "would not be comparable"),
        ("tune.storage=nonsense", "check tune.storage"),
        ("tune.space.tokenizer.pieces=300,301", "no trial completed"),
        ("tune.space.model.heads=3,5", "no trial completed"),
    ],
)
def test_invalid_options_are_reported(command, tiny_run_arguments, tmp_path, override, cause):
    command(
        "jaxnmt", "tune", "--out", tmp_path, *tiny_run_arguments, "--trials", 2, override
    ).assert_usage_error(cause)
