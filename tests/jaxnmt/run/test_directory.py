"""What `train`, `distill` and `tune` may write in --out, and how they report a damaged file there."""

import json
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary import Writer

from jaxnmt.config.task_schema import DistillConfig
from jaxnmt.data.demo_grammar import generate_demo_splits
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.metrics_log import MetricsLogger
from jaxnmt.run.progress import Validation
from jaxnmt.run.setup import resolve_config_and_texts
from jaxnmt.training import trainer
from jaxnmt.training.soft_labels import load_or_compute_soft_labels
from nmtcore.errors import UserError
from nmtcore.model.directory import load_model
from tests.support.builders import write_pairs
from tests.support.processes import ROOT

STORED_RUN = ROOT / "tests/format_1/run"
PASSWORD = "s3cr3t"


def read_tree(directory):
    """Map each path under `directory` to its bytes, or to False if it is not a file."""
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 16 * 8])


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_command(command, monkeypatch, tmp_path, output_directory):
    """Run a command on a small corpus, with the training loop stubbed out."""
    monkeypatch.setattr(trainer, "train", lambda *_: Validation(1, 1.0, 1.0))
    files = write_pairs(tmp_path, generate_demo_splits()["train"][:60])
    flags = {"train": [], "tune": ["--trials", 1], "distill": ["--teacher", STORED_RUN / "model"]}
    corpus = ["--source", files["source"], "--target", files["target"], "tokenizer.pieces=400"]
    return lambda name, *arguments: command(
        "jaxnmt", name, "--out", output_directory, *corpus, *flags[name], *arguments
    )


FOREIGN_RUN = {
    "run.json": '{"tool": 1}',
    "metrics.jsonl": '{"step": 5}\n',
    "tensorboard/events.out.tfevents.1": "x",
}


@pytest.mark.parametrize(
    ("name", "files"),
    [
        *((name, FOREIGN_RUN) for name in ("train", "distill", "tune")),
        *((name, {"store/notes.prepared/a.txt": "x"}) for name in ("train", "distill", "tune")),
        *((name, {"study.json": '{"tool": 1}'}) for name in ("train", "tune")),
        ("train", {"run.json": '{"format_version": 1}'}),
        ("train", {"tokenizer.model": "x"}),
        ("train", {".lock": "4711"}),
        ("distill", {"lessons/valid.source": "x"}),
        ("distill", {"stage1/notes.txt": "x"}),
        ("distill", {"stage1/run.json": "{}"}),
        ("distill", {"metrics.jsonl": "x"}),
        ("tune", {"trials/0/a.txt": "x"}),
        ("tune", {"study.db": ""}),
    ],
)
def test_directory_with_another_programs_outputs_is_rejected_unmodified(
    run_command, output_directory, name, files
):
    write_files(output_directory, files)
    original_tree = read_tree(output_directory)
    run_command(name).assert_usage_error(output_directory, "--out")
    assert read_tree(output_directory) == original_tree


@pytest.mark.parametrize(
    ("first_command", "second_command"), [("train", "tune"), ("tune", "train"), ("train", "distill")]
)
def test_output_directory_of_another_command_is_rejected(
    run_command, output_directory, first_command, second_command
):
    run_command(first_command).assert_success()
    original_tree = read_tree(output_directory)
    run_command(second_command).assert_usage_error(output_directory, "--out")
    assert read_tree(output_directory) == original_tree


def test_train_rejects_an_unfinished_distillation(run_command, output_directory):
    shutil.copytree(STORED_RUN, output_directory / "stage1")
    run_command("train").assert_usage_error("unfinished distillation")
    assert not (output_directory / "run.json").exists()


@pytest.mark.parametrize("name", ["train", "tune"])
def test_unrelated_files_are_preserved_by_failed_and_successful_runs(run_command, output_directory, name):
    write_files(output_directory, {"train.log": "x", "data/corpus.tsv": "x"})
    original_tree = read_tree(output_directory)
    run_command(name, "data.valid_corpus=missing.tsv").assert_usage_error("missing.tsv")
    assert read_tree(output_directory) == original_tree
    run_command(name).assert_success()
    write_files(output_directory, {"store/notes.prepared/a.txt": "x"})
    run_command(name).assert_success()
    assert original_tree.items() <= read_tree(output_directory).items()
    assert (output_directory / "store/notes.prepared/a.txt").exists()


def test_cleanup_after_an_error_preserves_a_concurrently_written_file(output_directory):
    with pytest.raises(UserError), RunDirectory(output_directory).lock():
        write_files(output_directory, {"train.log": "x"})
        raise UserError("mistake")
    assert [path.name for path in output_directory.iterdir()] == ["train.log"]


def test_run_killed_before_writing_its_record_can_be_restarted(run_command, output_directory):
    run_command("train").assert_success()
    for name in ("run.json", "tokenizer.model"):
        (output_directory / name).unlink()
    run_command("train").assert_success()


def test_resuming_replaces_only_the_runs_own_tensorboard_events(output_directory):
    run = RunDirectory(output_directory)
    logger = MetricsLogger(run, 0)
    for step in (1, 2):
        logger.write(step, loss=step / 3, target_tokens=10**9 + 1)
    logger.close()
    run_files = set(run.tensorboard.iterdir())
    writer = Writer(str(run.tensorboard))
    writer.add_scalar("loss", 7.0, 1)
    writer.close()
    write_files(run.tensorboard, {"events.out.tfevents.0.other": "not an event file at all"})
    foreign_files = set(run.tensorboard.iterdir()) - run_files
    MetricsLogger(run, 1).close()
    (rewritten_file,) = set(run.tensorboard.iterdir()) - foreign_files
    assert all(path.exists() for path in foreign_files) and rewritten_file not in run_files
    assert [event.step for event in EventAccumulator(str(rewritten_file)).Reload().Tensors("loss")] == [1]


@pytest.mark.parametrize(
    "content", ["[]", "null", '{"format_version": 1', '{"format_version": 1, "settings": []}']
)
@pytest.mark.parametrize(("name", "record"), [("train", "run.json"), ("tune", "study.json")])
def test_malformed_record_is_reported_with_its_path(run_command, output_directory, name, record, content):
    write_files(output_directory, {record: content})
    run_command(name).assert_usage_error(output_directory / record, "backup")


@pytest.mark.parametrize("line", ["[]", "{}", '{"step": "1"}', "text"])
def test_malformed_metrics_row_is_reported_and_preserved(output_directory, line):
    content = f'{line}\n{{"step": 1, "loss": 2.0}}\n'
    write_files(output_directory, {"metrics.jsonl": content})
    with pytest.raises(UserError, match=r"line 1 of .*metrics.jsonl"):
        MetricsLogger(RunDirectory(output_directory), 1)
    assert (output_directory / "metrics.jsonl").read_text() == content


@pytest.mark.parametrize("overrides", [{"step": "four"}, {"best": [1]}, {"cursor": None}])
def test_malformed_checkpoint_progress_is_reported(command, output_directory, tmp_path, overrides):
    path = shutil.copytree(STORED_RUN, output_directory) / "checkpoints/4/progress/metadata"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | overrides))
    command(
        "jaxnmt", "convert", output_directory, "--step", 4, "--out", tmp_path / "model"
    ).assert_usage_error("checkpoint 4", "damaged")


@pytest.mark.parametrize("has_manifest", [True, False])
def test_truncated_cache_entry_is_reported_and_rebuilt_after_deletion(
    run_command, output_directory, has_manifest
):
    run_command("train").assert_success()
    if not has_manifest:
        for manifest in output_directory.glob("store/*/sizes.json"):
            manifest.unlink()
    run_command("train").assert_success()
    paths = [
        path for path in output_directory.glob("store/*/*") if has_manifest or path.name != "tokenizer.model"
    ]
    for path in paths:
        content = path.read_bytes()
        truncate_file(path)
        run_command("train").assert_usage_error(path.parent, "delete")
        path.write_bytes(content)
    truncate_file(path)
    shutil.rmtree(path.parent)
    run_command("train").assert_success()


def test_truncated_soft_labels_are_reported_and_other_files_preserved(tmp_path, output_directory):
    teacher = STORED_RUN / "model"
    run = RunDirectory(output_directory)
    overrides = {
        "data": write_pairs(tmp_path, generate_demo_splits()["train"][:20]),
        "adapt": {"init": teacher},
    }
    data = run.start_or_resume(*resolve_config_and_texts(None, overrides, run.cache))
    arguments = DistillConfig(teacher=teacher), load_model(teacher), data, run.soft_labels
    write_files(run.soft_labels, {"notes.txt": "x"})
    expected = np.array(load_or_compute_soft_labels(*arguments).ids)
    assert (run.soft_labels / "notes.txt").exists()
    for name in ("ids", "chunks_done"):
        (path,) = run.soft_labels.glob(f"*/{name}")
        truncate_file(path)
        with pytest.raises(UserError, match=f"{path.parent} is damaged.*delete"):
            load_or_compute_soft_labels(*arguments)
        shutil.rmtree(path.parent)
        np.testing.assert_array_equal(load_or_compute_soft_labels(*arguments).ids, expected)


def find_files_with_password(directory):
    return [
        path for path, content in read_tree(directory).items() if content and PASSWORD.encode() in content
    ]


@pytest.mark.filterwarnings("ignore:Query string argument")
@pytest.mark.parametrize("name", ["train", "tune"])
def test_a_database_password_is_stored_nowhere_and_removed_from_old_records(
    run_command, tmp_path, output_directory, name
):
    url = f"sqlite:///{tmp_path / 'shared.db'}?password={PASSWORD}"
    result = run_command(name, f"tune.storage={url}").assert_success()
    assert PASSWORD not in result.out + result.err and not find_files_with_password(output_directory)
    (path,) = output_directory.rglob("run.json")
    record = json.loads(path.read_bytes())
    record["config"]["tune"]["storage"] = url
    path.write_text(json.dumps(record))
    run_command(name, f"tune.storage={url}").assert_success()
    assert not find_files_with_password(output_directory)


@pytest.mark.parametrize(
    "override",
    [
        f"tune.storage=nosuchdialect://user:{PASSWORD}@host/db",
        f"tune.storage=nosuchdialect://user:{PASSWORD}",
        f"tune.storage=nosuchdialect://user:{{{PASSWORD}}}@host/db",
        f"tune=nosuchdialect://user:{PASSWORD}{'x' * 60}@host/db",
        f"tune.trials=nosuchdialect://host/db?password={PASSWORD}",
        f"nosuchdialect://user:{PASSWORD}@host/db",
        f"tune.storage:nosuchdialect://user:{PASSWORD}@host/db?sslmode=require",
    ],
)
def test_override_error_redacts_the_password(run_command, override):
    result = run_command("tune", override)
    result.assert_usage_error()
    assert PASSWORD not in result.err


@pytest.mark.parametrize(
    "template", ["tune:\n  storage: 'URL\n", "tune: {storage: [URL]}", "tune: URL", "tune: {storage:URL}"]
)
def test_recipe_error_redacts_the_password(run_command, tmp_path, template):
    (tmp_path / "recipe.yaml").write_text(template.replace("URL", f"db://u:{PASSWORD}@h/db"))
    result = run_command("tune", "--config", tmp_path / "recipe.yaml")
    result.assert_usage_error()
    assert PASSWORD not in result.err
