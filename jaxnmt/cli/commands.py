"""The subcommands of `jaxnmt`. Slow imports are deferred until a command runs."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxnmt
from jaxnmt.cli import process
from jaxnmt.cli.data_options import LanguageOption, build_overrides, with_data_options
from nmtcore.cli.app import create_cli_app, run_app
from nmtcore.cli.commands import add_import_command, add_shared_commands
from nmtcore.errors import UserError, explain_out_of_memory, require_local_path

if TYPE_CHECKING:
    from nmtcore.model.directory import Model

app = create_cli_app("Train translation models in JAX.")
app.callback()(process.enable_compilation_cache)

RecipeOption = Annotated[str | None, typer.Option(help="A recipe's name, or a YAML file.")]
OverridesArgument = Annotated[list[str] | None, typer.Argument(metavar="[KEY.PATH=VALUE]...")]
InitOption = Annotated[Path | None, typer.Option(help="A model directory to fine-tune.")]
_MEMORY_REMEDY = (
    "halve train.batch_tokens and double train.accumulate, which keeps the batch size, "
    "or set train.gradient_checkpointing=true"
)


def _list_input_paths(config: str | None, overrides: list[str] | None, *flags: Any) -> list[Path]:
    """The existing files and directories that `config`, the `overrides` and the other `flags` name."""
    values = [config, *(override.partition("=")[2] for override in overrides or [])]
    for flag in flags:
        values += flag if isinstance(flag, list) else [flag]
    return [Path(value) for value in values if value and os.path.exists(value)]  # noqa: PTH110 (never raises)


@app.command()
@with_data_options(has_general_corpus=True)
def train(
    overrides: OverridesArgument = None,
    config: RecipeOption = None,
    out: Annotated[Path | None, typer.Option(help="The run's directory. Default: runs/RECIPE.")] = None,
    init: InitOption = None,
    coordinator: Annotated[
        str | None, typer.Option(help="ADDRESS:PORT of host 0. Default: detected under Slurm and MPI.")
    ] = None,
    host_count: Annotated[
        int | None, typer.Option("--hosts", min=1, help="The number of training processes.")
    ] = None,
    host_index: Annotated[int | None, typer.Option(min=0, help="This process's rank, from 0.")] = None,
    **data_flags: Any,
) -> None:
    """Train or fine-tune a model, or resume the run in --out. With no options, train the demo."""
    from jaxnmt.run.setup import choose_run_directory, load_prepared_run, resolve_config_and_texts
    from jaxnmt.training.distributed import join_process_group
    from nmtcore.cli.output_paths import check_training_output

    process.configure_training_allocator()
    config_overrides = build_overrides(overrides, data_flags, adapt={"init": init})
    run = choose_run_directory(config, out, config_overrides)
    check_training_output(run.path, "run", _list_input_paths(config, overrides, init, *data_flags.values()))
    with (
        join_process_group(coordinator, host_count, host_index) as hosts,
        run.lock() if hosts.is_primary else contextlib.nullcontext(),
    ):
        with hosts.primary_first():
            if hosts.is_primary:
                resolved_config, texts = resolve_config_and_texts(config, config_overrides, run.cache, run)
                if resolved_config.distill.teacher and not run.has_checkpoints():
                    raise UserError("distill.teacher is set; run `jaxnmt distill` instead")
                data = run.start_or_resume(resolved_config, texts)
            else:
                resolved_config, data = load_prepared_run(run)
        if hosts.count == 1:
            process.configure_cpu_devices(resolved_config.train.batch_tokens, resolved_config.model.width)
        from jaxnmt.training import trainer  # Imported late, so that a config error is reported quickly.

        process.silence_orbax_errors()
        with explain_out_of_memory(_MEMORY_REMEDY):
            trainer.train(resolved_config, data, run, hosts, None, process.create_heap_trimmer())


@app.command()
@with_data_options(has_general_corpus=False)
def distill(
    overrides: OverridesArgument = None,
    teacher: Annotated[Path | None, typer.Option(help="The teacher's model directory.")] = None,
    config: RecipeOption = None,
    out: Annotated[Path, typer.Option(help="The run's directory.")] = Path("runs/student"),
    monolingual: Annotated[
        list[Path] | None,
        typer.Option(help="Additional source text for the teacher to translate. May be repeated."),
    ] = None,
    **data_flags: Any,
) -> None:
    """Train a small, fast student from a teacher. The same command resumes it."""
    from jaxnmt.run.directory import RunDirectory
    from jaxnmt.run.setup import resolve_config_and_texts
    from nmtcore.cli.output_paths import check_training_output

    process.configure_training_allocator()
    config_overrides = build_overrides(
        overrides, data_flags, distill={"teacher": teacher, "monolingual": monolingual}
    )
    input_paths = _list_input_paths(config, overrides, teacher, monolingual, *data_flags.values())
    check_training_output(out, "run", input_paths)
    run = RunDirectory(out)
    with run.lock():
        resolved_config, texts = resolve_config_and_texts(config, config_overrides, run.teacher_cache)
        if not resolved_config.distill.teacher or resolved_config.adapt.init:
            raise UserError("distill trains a new student: give --teacher, and no adapt.init")
        process.configure_cpu_devices(resolved_config.train.batch_tokens, resolved_config.model.width)
        from jaxnmt.distillation import stages

        process.silence_orbax_errors()
        with explain_out_of_memory(_MEMORY_REMEDY):
            print(stages.distill(resolved_config, texts, run, process.create_heap_trimmer()))


@app.command()
@with_data_options(has_general_corpus=True)
def tune(
    overrides: OverridesArgument = None,
    config: RecipeOption = None,
    out: Annotated[Path, typer.Option(help="The study's directory.")] = Path("runs/study"),
    init: InitOption = None,
    trials: Annotated[
        int | None, typer.Option(min=1, help="The total number of trials over all workers. Default: 20.")
    ] = None,
    **data_flags: Any,
) -> None:
    """Tune hyperparameters. The same command resumes the study, or joins it as another worker."""
    from jaxnmt.tuning.study import Study
    from nmtcore.cli.output_paths import check_training_output

    process.configure_training_allocator()
    check_training_output(out, "study", _list_input_paths(config, overrides, init, *data_flags.values()))
    config_overrides = build_overrides(overrides, data_flags, adapt={"init": init}, tune={"trials": trials})
    process.silence_optuna_info()
    study = Study(out, config, config_overrides)
    process.configure_cpu_devices(study.config.train.batch_tokens, study.config.model.width)
    from jaxnmt.tuning import worker

    process.silence_orbax_errors()
    with explain_out_of_memory(_MEMORY_REMEDY):
        worker.run_trials(study, process.create_heap_trimmer())
    print(study.report_results())


@app.command()
def inspect(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="FILE [FILE] [KEY.PATH=VALUE]...")] = None,
    config: RecipeOption = None,
    source_lang: LanguageOption = None,
    target_lang: LanguageOption = None,
    init: InitOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Read a corpus as training would, and report filtered pairs by reason, lengths and samples."""
    from jaxnmt.run import inspection

    arguments = arguments or []
    overrides = [argument for argument in arguments if "=" in argument and not Path(argument).exists()]
    files = [require_local_path(argument) for argument in arguments if argument not in overrides]
    if len(files) > 2 or not (files or config or overrides):
        raise UserError("give one file with both sides, a source file and a target file, or --config")
    data_flags: dict[str, Any] = (
        {"corpus": files} if len(files) == 1 else dict(zip(["source", "target"], files, strict=False))
    )
    data_flags |= {"source_lang": source_lang, "target_lang": target_lang}
    report = inspection.inspect_corpora(config, build_overrides(overrides, data_flags, adapt={"init": init}))
    text = json.dumps(report, ensure_ascii=False) if as_json else inspection.format_report(report)
    sys.stdout.buffer.write(f"{text}\n".encode())


@app.command()
def convert(
    run: Annotated[Path, typer.Argument(help="The directory of a finished, running or interrupted run.")],
    out: Annotated[Path, typer.Option(help="The model directory to write.")],
    step: Annotated[int | None, typer.Option(help="Convert the checkpoint of this step.")] = None,
    best: Annotated[bool, typer.Option("--best", help="Convert the checkpoint that validated best.")] = False,
    average: Annotated[
        int | None, typer.Option(min=1, help="Average this number of most recent checkpoints.")
    ] = None,
) -> None:
    """Convert a checkpoint (by default the newest) to a model directory, which both twins load."""
    from jaxnmt.run.directory import RunDirectory
    from jaxnmt.training.model_selection import convert_checkpoint
    from nmtcore.cli.output_paths import check_model_output
    from nmtcore.system.console import log_message

    check_model_output(out, {}, origin=run)
    process.silence_orbax_errors()
    steps = convert_checkpoint(RunDirectory(run), out, step, best, average)
    label = "step" if len(steps) == 1 else "the mean of steps"
    log_message(f"Saved {label} {', '.join(map(str, steps))} to {out}")


@app.command()
def verify(model: Annotated[Path, typer.Argument(help="A model directory.")]) -> None:
    """Check a model against its parity probe, or add the probe if it has none."""
    from jaxnmt import probe
    from nmtcore.system.console import log_message

    relative_errors = probe.verify_probe(model)
    if relative_errors is None:
        log_message(f"Added a parity probe to {model}")
    else:
        max_error = max(relative_errors.values())
        log_message(f"The probe holds: the beams match, and the maximum relative error is {max_error:.1e}")


def _save_imported_model(model: "Model", directory: Path) -> None:
    from jaxnmt.probe import save_with_probe

    save_with_probe(model, directory)


add_shared_commands(app, jaxnmt.load)
add_import_command(app, _save_imported_model)


def main(arguments: list[str] | None = None) -> None:
    run_app(app, arguments)
