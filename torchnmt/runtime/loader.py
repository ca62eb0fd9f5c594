"""Loading a model directory or an exported file."""

import zipfile
from pathlib import Path
from typing import BinaryIO

import torch

from nmtcore.errors import UserError, reject_lfs_pointer, report_damaged_file
from nmtcore.inference.engine_names import EngineName
from nmtcore.inference.translator import Translator
from nmtcore.model.directory import CONFIG_FILE, WEIGHTS_FILE, load_model, read_metadata_and_tokenizer
from nmtcore.model.origin import load_with_origin
from nmtcore.system.allocator import trim_heap
from torchnmt.runtime import torchscript
from torchnmt.runtime.engine import TorchEngine, build_inference_module
from torchnmt.runtime.quantization import check_stored_weights, quantize_weights

PT2_ENCODER_FILE, PT2_DECODER_FILE = "encoder.pt2", "decoder.pt2"
_REMEDY = "copy it again, or recreate it with `torchnmt export`"
_DOS_DIRECTORY_ATTRIBUTE = 0x10


def select_device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"the device '{name}' cannot be used: {str(error).splitlines()[0]}") from None


def _check_archive(archive: zipfile.ZipFile) -> None:
    """Torch checks no CRC, and reads uninitialised memory for an entry that is marked as a directory."""
    for entry in archive.infolist():
        if entry.header_offset < 0 or entry.external_attr & _DOS_DIRECTORY_ATTRIBUTE:
            raise zipfile.BadZipFile(f"{entry.filename} has an invalid header")
    if damaged_name := archive.testzip():
        raise zipfile.BadZipFile(f"{damaged_name} has the wrong checksum")


def load_export(file: BinaryIO, path: Path, device: torch.device, engine_name: EngineName) -> Translator:
    """Load the export in `file`. `path` is for error messages."""
    not_export_message = (
        f"{path} is neither a model directory nor a complete file from `torchnmt export`; "
        "check the path, or copy the file again"
    )
    with report_damaged_file(path, _REMEDY):
        if not zipfile.is_zipfile(file):
            raise UserError(not_export_message)
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            root = names[0].partition("/")[0] if names else ""
            if f"{root}/extra/{CONFIG_FILE}" not in names:
                raise UserError(not_export_message)
            _check_archive(archive)
            metadata, tokenizer = read_metadata_and_tokenizer(
                lambda name: archive.read(f"{root}/extra/{name}"), path
            )
            if engine_name == "torchscript":
                return Translator(TorchEngine(torchscript.load_program(file, device)), metadata, tokenizer)
            weights = torchscript.read_weights(archive, root, metadata.model)
            check_stored_weights(weights, metadata.model)
    return Translator(
        TorchEngine(build_inference_module(metadata.model, weights, device)), metadata, tokenizer
    )


def load_translator(path: Path, device_name: str | None, engine_name: EngineName) -> Translator:
    device = select_device(device_name)
    translator, origin = load_with_origin(path, lambda: _load_export_or_directory(path, device, engine_name))
    translator.origin = origin
    trim_heap()  # The workers allocate from other arenas, and would not reuse what loading freed.
    return translator


def _load_export_or_directory(path: Path, device: torch.device, engine_name: EngineName) -> Translator:
    if path.is_file():
        reject_lfs_pointer(path)
        with path.open("rb") as file:
            return load_export(file, path, device, engine_name)
    if (path / PT2_DECODER_FILE).exists() and not (path / WEIGHTS_FILE).exists():
        raise UserError(
            f"{path} was exported with --format pt2, for Torch alone; "
            "pass the model directory, or an export in the default format"
        )
    model = load_model(path)
    if engine_name == "torchscript":
        raise UserError(f"the engine torchscript runs an export, but {path} is a model directory")
    weights = quantize_weights(model.weights, "float32")
    model.weights.clear()  # So that each projection is freed once it is packed.
    module = build_inference_module(model.metadata.model, weights, device)
    return Translator(TorchEngine(module), model.metadata, model.tokenizer)
