"""The commands that `jaxnmt` and `torchnmt` share. Slow imports are deferred until a command runs."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nmtcore.cli.app import with_search_options
from nmtcore.errors import UserError, require_local_path
from nmtcore.inference.engine_names import ENGINE_HELP, EngineName
from nmtcore.inference.search_options import SearchOptions

if TYPE_CHECKING:
    from nmtcore.inference.translator import Translator
    from nmtcore.model.directory import Model

ModelPath = Annotated[Path, typer.Argument(help="A model directory or, for torchnmt, an exported file.")]
SourceLang = Annotated[str | None, typer.Option(help="The source language, if the model has several.")]
TargetLang = Annotated[str | None, typer.Option(help="The target language, if the model has several.")]
TextFormat = Annotated[
    Literal["text", "html", "raw"],
    typer.Option(help="html preserves markup; raw passes each line to the model unchanged."),
]
GlossaryFile = Annotated[Path | None, typer.Option(help="A CSV or TSV file of terms and their translations.")]


Loader = Callable[[Path], "Translator"]


def add_shared_commands(app: typer.Typer, load: Loader, load_program: Loader | None = None) -> None:
    """Register the shared commands on `app`. `load_program` is the loader for `--engine torchscript`."""

    @app.command()
    @with_search_options()
    def translate(
        model: ModelPath,
        input: Annotated[Path | None, typer.Option(help="Read this file instead of stdin.")] = None,
        output: Annotated[Path | None, typer.Option(help="Write this file instead of stdout.")] = None,
        as_json: Annotated[
            bool, typer.Option("--json", help="Write JSON Lines, with scores and alternatives.")
        ] = False,
        source_lang: SourceLang = None,
        target_lang: TargetLang = None,
        format: TextFormat = "text",
        glossary: GlossaryFile = None,
        engine: Annotated[EngineName, typer.Option(help=ENGINE_HELP, hidden=not load_program)] = "auto",
        **search_options: Any,
    ) -> None:
        """Translate text, writing one output line for each input line."""
        from nmtcore.cli.output_paths import check_not_input, check_output_file
        from nmtcore.documents.lines import format_line, translate_lines
        from nmtcore.system import atomic

        if not (load_translator := load if engine == "auto" else load_program):
            raise UserError(f"--engine {engine} is an option of `torchnmt translate`")
        # A line of plain text holds one translation.
        as_json |= SearchOptions.parse(search_options).n_best > 1
        inputs = {
            "the input file": input or sys.stdin,
            "the glossary file": glossary,
            "the model file": model,
        }
        if output:
            check_output_file(output, "--output", inputs)
        else:
            check_not_input(sys.stdout, "stdout", inputs)
        with (
            atomic.open_output(output)
            if output
            else contextlib.nullcontext(sys.stdout.buffer) as output_stream
        ):
            translator = load_translator(model).for_languages(source_lang, target_lang)
            options = search_options | {"format": format, "glossary": glossary}
            for chunk in translate_lines(translator, _read_line_blocks(input), input or "stdin", options):
                output_stream.write(
                    "".join(format_line(translation, as_json) for translation in chunk).encode()
                )
                output_stream.flush()

    @app.command()
    @with_search_options("n_best")
    def evaluate(
        model: ModelPath,
        source: Annotated[Path, typer.Option(help="The sentences to translate.")],
        reference: Annotated[Path, typer.Option(help="Their reference translations.")],
        as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
        source_lang: SourceLang = None,
        target_lang: TargetLang = None,
        format: TextFormat = "text",
        glossary: GlossaryFile = None,
        **search_options: Any,
    ) -> None:
        """Translate a test set, and print sacreBLEU and chrF with 95% confidence intervals."""
        from nmtcore import metrics
        from nmtcore.documents.lines import translate_lines

        sources, references = _read_pairs(source, reference)
        translator = load(model).for_languages(source_lang, target_lang)
        options = search_options | {"format": format, "glossary": glossary}
        hypotheses = [
            translation.text
            for chunk in translate_lines(translator, [sources], source, options)
            for translation in chunk
        ]
        report = metrics.evaluate(hypotheses, references, translator.target_langs[0])
        if as_json:
            print(json.dumps(report))
            return
        for key, name in (("bleu", "BLEU"), ("chrf", "chrF")):
            print(f"{name} {report[key]:.2f} ± {report[key + '_interval']:.2f}  {report[key + '_signature']}")

    @app.command()
    def score(
        model: ModelPath,
        source: Annotated[Path, typer.Option(help="Source sentences.")],
        target: Annotated[Path, typer.Option(help="The translations to score, line-aligned with --source.")],
        length_penalty: Annotated[
            float, typer.Option(help="Length normalisation exponent; 0 gives the total log-probability.")
        ] = 1.0,
        target_lang: TargetLang = None,
    ) -> None:
        """Print the model's log-probability per token for each sentence pair."""
        sources, targets = _read_pairs(source, target)
        for value in load(model).score(sources, targets, length_penalty, target_lang):
            print(f"{value:.6f}")

    @app.command()
    def shortlist(
        model: Annotated[Path, typer.Argument(help="A model directory.")],
        texts: Annotated[
            list[Path], typer.Argument(help="Text in the target language, one sentence per line.")
        ],
        out: Annotated[Path, typer.Option(help="The model directory to write.")],
        size: Annotated[
            int, typer.Option(min=1, help="The maximum number of tokens in the shortlist.")
        ] = 8000,
    ) -> None:
        """Copy a model with a vocabulary shortlist: the tokens of these texts and of each source.

        The copy decodes faster, because it generates no other token.
        """
        from nmtcore.cli.output_paths import check_model_output
        from nmtcore.inference.probe import read_probe
        from nmtcore.model.directory import has_outdated_probe, load_model, save_model
        from nmtcore.model.shortlist import add_shortlist
        from nmtcore.readers.lines import read_lines
        from nmtcore.system.console import log_message

        check_model_output(out, {f"the text {path}": path for path in texts}, origin=model)
        shortlisted_model = add_shortlist(
            load_model(model), (line for path in texts for line in read_lines(path)), size
        )
        save_model(shortlisted_model, out, None if has_outdated_probe(model) else read_probe(model))
        config = shortlisted_model.metadata.model
        log_message(
            f"Saved {out}: shortlist of {len(config.shortlist):,} in {config.vocabulary.target_size:,} tokens"
        )

    @app.command()
    def attention(
        model: ModelPath,
        sentence: Annotated[str, typer.Argument(help="The source sentence.")],
        out: Annotated[Path, typer.Option(help="A .png or .svg file.")] = Path("attention.png"),
        kind: Annotated[
            str, typer.Option(help="The attention to plot: cross, encoder or decoder.")
        ] = "cross",
        layer: Annotated[
            str, typer.Option(help="A 0-based index, mean, or all (one panel per layer).")
        ] = "mean",
        head: Annotated[
            str, typer.Option(help="A 0-based index, mean, or all (one panel per head).")
        ] = "mean",
        target: Annotated[
            str | None, typer.Option(help="The target sentence. Default: the model's translation.")
        ] = None,
        target_lang: TargetLang = None,
    ) -> None:
        """Plot the attention weights of a sentence, and print its translation."""
        from nmtcore.cli.output_paths import check_output_file
        from nmtcore.inference.attention_plot import plot_attention
        from nmtcore.system.console import log_message

        check_output_file(out, "--out", {"the model file": model})
        maps = load(model).attention(sentence, target, target_lang)
        plot_attention(maps, out, kind, layer, head)
        print(maps.translation)
        log_message(f"Saved {out}")


def add_import_command(app: typer.Typer, save: Callable[["Model", Path], None]) -> None:
    @app.command("import")
    def import_checkpoint(
        name_or_path: Annotated[
            str, typer.Argument(help="A model on the Hugging Face hub, or its directory.")
        ],
        out: Annotated[Path, typer.Option(help="The model directory to write.")],
        source_lang: Annotated[
            str | None, typer.Option(help="The source language. Default: the checkpoint's; en for T5.")
        ] = None,
        target_lang: Annotated[
            str | None, typer.Option(help="The target language. Default: the checkpoint's; de for T5.")
        ] = None,
        prefix: Annotated[
            str | None,
            typer.Option(help="Text to prepend to each source. Default: derived from the languages."),
        ] = None,
    ) -> None:
        """Convert a Marian or T5 checkpoint to a model directory."""
        from nmtcore.cli.output_paths import check_model_output
        from nmtcore.huggingface.importer import import_model
        from nmtcore.system.console import log_message

        check_model_output(out, {"a file of the checkpoint": require_local_path(name_or_path)})
        model = import_model(name_or_path, source_lang, target_lang, prefix)
        save(model, out)
        source_prefix = model.metadata.tokenizer.source_prefix
        prefix_note = f", with the prefix '{source_prefix}'" if source_prefix else ""
        log_message(f"Saved {out}: {model.metadata.directions[0]}{prefix_note}")


def _read_line_blocks(path: Path | None) -> Iterator[list[str]]:
    from nmtcore.readers.lines import decode_line_blocks, open_bytes

    with open_bytes(path) if path else contextlib.nullcontext(sys.stdin.buffer) as stream:
        yield from decode_line_blocks(stream, path or "stdin")


def _read_pairs(source_path: Path, target_path: Path) -> tuple[list[str], list[str]]:
    from nmtcore.readers.pairs import read_two_files

    pairs = list(read_two_files(source_path, target_path))
    if not pairs:
        raise UserError(f"{source_path} and {target_path} are empty")
    return [source for source, _ in pairs], [target for _, target in pairs]
