"""Export of a model directory. Nothing is written unless it passes the parity probe."""

import io
from pathlib import Path
from typing import NamedTuple, get_args

import torch

from nmtcore.cli.output_paths import check_model_output, check_output_file
from nmtcore.errors import UserError
from nmtcore.inference.engine import Engine
from nmtcore.inference.engine_names import EngineName
from nmtcore.inference.probe import Drift, check_probe, check_probe_scores, measure_drift, read_probe
from nmtcore.model.directory import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    Model,
    has_outdated_probe,
    load_model,
    restrict_to_target,
    serialize_metadata_files,
)
from nmtcore.model.weights import Weights
from nmtcore.system import atomic
from torchnmt.export import pt2
from torchnmt.runtime import torchscript
from torchnmt.runtime.engine import TorchEngine, build_reference_module
from torchnmt.runtime.loader import PT2_DECODER_FILE, load_export
from torchnmt.runtime.quantization import DTYPES, Precision, quantize_weights

_CPU = torch.device("cpu")


class ExportReport(NamedTuple):
    parity_error: float | None  # the largest relative error in float32; None without a probe
    drift: Drift | None  # from float32; None if the export is float32
    size: int  # in bytes


def _read_model(directory: Path, target_lang: str | None) -> tuple[Model, Weights | None, dict[str, bytes]]:
    """The model, its probe, and the config and tokenizer files for `target_lang`."""
    model = load_model(directory)
    probe = None if has_outdated_probe(directory) else read_probe(directory)
    metadata, tokenizer = model.metadata, model.tokenizer
    if target_lang:
        metadata, tokenizer = restrict_to_target(metadata, tokenizer, target_lang)
    return model, probe, serialize_metadata_files(metadata, tokenizer)


def export_torchscript(
    directory: Path, out: Path, precision: Precision = "float32", target_lang: str | None = None
) -> ExportReport:
    """Export the model in `directory` to the file `out`, restricted to `target_lang` if that is set.

    The report has the worst figures among the engines that can run the file.
    Raises ParityError, and writes nothing, if one disagrees with the directory's probe in float32.
    """
    check_output_file(out, "--out", {"the model file": directory}, writes_export=True)
    model, probe, extra_files = _read_model(directory, target_lang)
    archives = {
        name: torchscript.compile_archive(
            model.metadata.model, quantize_weights(model.weights, name), extra_files
        )
        for name in DTYPES
        if name in ("float32", precision)
    }

    def load_engine(archive: bytes, engine_name: EngineName) -> Engine:
        return load_export(io.BytesIO(archive), out, _CPU, engine_name).engine

    errors: list[float] = []
    drifts = []
    for engine_name in get_args(EngineName):
        float32_engine = load_engine(archives["float32"], engine_name)
        if probe:
            errors += check_probe(probe, model, float32_engine).values()
        if precision != "float32":
            drifts.append(measure_drift(model, float32_engine, load_engine(archives[precision], engine_name)))
    atomic.write_bytes(out, archives[precision])
    return ExportReport(max(errors, default=None), max(drifts, default=None), len(archives[precision]))


def export_pt2(directory: Path, out: Path, target_lang: str | None = None) -> ExportReport:
    """As `export_torchscript`, but `out` is a directory with two float32 programs and the tokenizer."""
    check_model_output(out, {"the model file": directory})
    is_export = (out / PT2_DECODER_FILE).is_file() and not (out / WEIGHTS_FILE).exists()
    if out.exists() and not is_export and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"--out {out} exists and is not a pt2 export; delete it, or choose another --out")
    model, probe, files = _read_model(directory, target_lang)
    config = model.metadata.model
    errors: list[float] = []
    if probe:  # The programs return no attention, so check that on the modules that they are traced from.
        module = build_reference_module(config, quantize_weights(model.weights, "float32"), _CPU)
        errors += check_probe(probe, model, TorchEngine(module)).values()
    files |= pt2.serialize_programs(config, model.weights)
    if probe:
        scorer = pt2.ProgramScorer(files, config)
        errors += check_probe_scores(probe, scorer.score, config.vocabulary.pad_id).values()
    with atomic.create_directory_atomically(out, CONFIG_FILE) as temporary_directory:
        for name, content in files.items():
            (temporary_directory / name).write_bytes(content)
    return ExportReport(max(errors, default=None), None, sum(map(len, files.values())))
