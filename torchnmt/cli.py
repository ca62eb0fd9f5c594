"""The `torchnmt` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import torchnmt
from nmtcore.cli.app import create_cli_app, run_app, with_search_options
from nmtcore.cli.commands import add_import_command, add_shared_commands
from nmtcore.errors import UserError
from nmtcore.inference.engine_names import ENGINE_HELP, EngineName
from nmtcore.system.allocator import configure_allocator
from torchnmt.serve import DEFAULT_QUEUE_SIZE

if TYPE_CHECKING:
    from nmtcore.inference.translator import Translator
    from nmtcore.model.directory import Model

app = create_cli_app("Run, export and serve translation models in PyTorch.")


def _load_translator(path: str | Path, engine: EngineName = "auto") -> "Translator":
    if engine == "torchscript":  # Unlike the kernels, it allocates large tensors in every step.
        # The setting is process-wide, so the library does not apply it. It must precede Torch's threads.
        configure_allocator(one_arena=False)
    return torchnmt.load(path, engine=engine)


def _save_imported_model(model: "Model", directory: Path) -> None:
    from nmtcore.model.directory import save_model

    save_model(model, directory)  # Without a probe, which only JAX can create.


add_shared_commands(app, _load_translator, lambda path: _load_translator(path, "torchscript"))
add_import_command(app, _save_imported_model)


@app.command()
def export(
    model: Annotated[Path, typer.Argument(help="A model directory.")],
    out: Annotated[Path, typer.Option(help="The file to write; for pt2, the directory.")],
    format: Annotated[
        Literal["torchscript", "pt2"],
        typer.Option(
            help="`torchscript` is one file to serve; `pt2` is `torch.export` programs for Torch alone."
        ),
    ] = "torchscript",
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise weights to int8: smallest and fastest.")
    ] = False,
    bf16: Annotated[
        bool, typer.Option("--bf16", help="Store weights as bfloat16: closer to float32.")
    ] = False,
    target_lang: Annotated[str | None, typer.Option(help="Keep only this target language.")] = None,
) -> None:
    """Check the model against JAX's parity probe, and write a self-contained export."""
    from nmtcore.model.directory import has_outdated_probe
    from nmtcore.system.console import log_message
    from torchnmt.export import exporter

    if int8 and bf16:
        raise UserError("pass --int8 or --bf16, not both")
    precision: exporter.Precision = "int8" if int8 else "bf16" if bf16 else "float32"
    if format == "torchscript":
        parity_error, drift, size = exporter.export_torchscript(model, out, precision, target_lang)
    elif precision == "float32":
        parity_error, drift, size = exporter.export_pt2(model, out, target_lang)
    else:
        raise UserError(f"--format pt2 is float32; drop --{precision}, or use --format torchscript")
    if parity_error is None:
        probe_kind = "probe for its 16-bit weights" if has_outdated_probe(model) else "probe"
        log_message(
            f"Warning: parity was not checked, because {model} has no {probe_kind}; `jaxnmt verify` adds one"
        )
    else:
        log_message(
            "Parity with JAX holds: the search results match, "
            f"and the largest relative error is {parity_error:.1e}"
        )
    if drift:
        log_message(
            f"Drift from float32: the logits' relative error is {drift.logits:.1%}; "
            f"the top-1 token is unchanged at {drift.top1_agreement:.0%} of the probe's positions"
        )
    log_message(f"Saved {out} ({size / 1e6:.1f} MB)")


@app.command()
@with_search_options("n_best")
def serve(
    models: Annotated[
        list[Path], typer.Argument(help="Exported files or model directories, one for each direction.")
    ],
    host: Annotated[
        str, typer.Option(help="The address to bind; 0.0.0.0 accepts remote clients.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 5000,
    target_lang: Annotated[str | None, typer.Option(help="Serve only this target language.")] = None,
    glossary: Annotated[
        list[Path] | None, typer.Option(help="A CSV or TSV file of terms and their translations; repeatable.")
    ] = None,
    api_keys: Annotated[
        Path | None, typer.Option(help="A file with one API key per line. TORCHNMT_API_KEYS is read too.")
    ] = None,
    queue: Annotated[
        int, typer.Option(min=1, max=1024, help="Maximum short requests in flight; further ones get 429.")
    ] = DEFAULT_QUEUE_SIZE,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A CORS origin that may call the API, or *; repeatable.")
    ] = None,
    engine: Annotated[EngineName, typer.Option(help=ENGINE_HELP)] = "auto",
    **search_options: Any,
) -> None:
    """Serve LibreTranslate's API, and a web page for trying it. SIGHUP reloads the files."""
    from torchnmt.serve import keys, server
    from torchnmt.serve.deployment import Deployment

    def load_deployment() -> Deployment:
        known_keys = keys.read_keys(api_keys)
        translators = [_load_translator(model, engine) for model in models]
        if target_lang:
            translators = [translator.for_target(target_lang) for translator in translators]
        return Deployment(translators, glossary or (), known_keys)

    server.serve(load_deployment, host, port, queue, allow_origin or (), search_options)


def main(arguments: list[str] | None = None) -> None:
    run_app(app, arguments)
