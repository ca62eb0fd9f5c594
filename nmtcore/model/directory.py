"""The model directory, the only format that the twins exchange. It is framework-neutral, with no pickle."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401 (It registers bfloat16 with NumPy, which safetensors needs.)
import safetensors
import safetensors.numpy
from pydantic import Field

from nmtcore.errors import (
    UserError,
    check_format_version,
    parse_json_object,
    reject_lfs_pointer,
    report_damaged_file,
)
from nmtcore.languages import CanonicalDirection, choose_target
from nmtcore.model.config import ModelConfig
from nmtcore.model.marian_tokenizer import MarianTokenizer
from nmtcore.model.tokenizer import Tokenizer, TokenizerSpec
from nmtcore.model.weights import Weights, check_weights, convert_to_float32
from nmtcore.settings import Settings
from nmtcore.system import atomic

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
PROBE_FILE = "probe.safetensors"
RUN_FILE = "run.json"  # identifies a run directory, whose model is in the subdirectory `model`
TOKENIZER_FILES = (*TokenizerSpec().file_names, *TokenizerSpec(kind="marian").file_names)
MODEL_FILES = (CONFIG_FILE, WEIGHTS_FILE, PROBE_FILE, *TOKENIZER_FILES)
_REMEDY = "copy the model again, or recreate it with the command that wrote it"
_PROBE_DTYPES_KEY = "weight_dtypes"  # in the probe file's metadata


class ModelMetadata(Settings):
    """The contents of config.json."""

    format_version: int = FORMAT_VERSION
    directions: tuple[CanonicalDirection, ...] = Field(min_length=1)
    model: ModelConfig
    tokenizer: TokenizerSpec


@dataclasses.dataclass(frozen=True)
class Model:
    metadata: ModelMetadata
    tokenizer: Tokenizer
    weights: Weights


def load_tokenizer(spec: TokenizerSpec, files: Mapping[str, bytes]) -> Tokenizer:
    return (MarianTokenizer if spec.kind == "marian" else Tokenizer)(spec, files)


def restrict_to_target(
    metadata: ModelMetadata, tokenizer: Tokenizer, language: str
) -> tuple[ModelMetadata, Tokenizer]:
    """Return the metadata and tokenizer of the same model, restricted to the target `language`."""
    target = choose_target(language, metadata.directions)
    directions = tuple(direction for direction in metadata.directions if direction.target == target)
    tokenizer = tokenizer.for_target(target)
    return metadata.model_copy(update={"directions": directions, "tokenizer": tokenizer.spec}), tokenizer


def _parse_metadata(content: bytes, origin: object) -> ModelMetadata:
    values = parse_json_object(content, f"{origin}: {CONFIG_FILE}", _REMEDY)
    check_format_version(values.get("format_version"), FORMAT_VERSION, origin)
    try:
        return ModelMetadata.parse(values)
    except UserError as error:
        raise UserError(f"{origin}: {CONFIG_FILE}: {error}; correct it, or copy the model again") from None


def serialize_metadata_files(metadata: ModelMetadata, tokenizer: Tokenizer) -> dict[str, bytes]:
    """Return config.json and the tokenizer files, keyed by file name. An export embeds the same files."""
    return {CONFIG_FILE: (metadata.model_dump_json(indent=2) + "\n").encode(), **tokenizer.files}


def read_metadata_and_tokenizer(
    read_file: Callable[[str], bytes], origin: object
) -> tuple[ModelMetadata, Tokenizer]:
    """Parse and validate the files that `read_file` returns by name. `origin` is for error messages."""
    metadata = _parse_metadata(read_file(CONFIG_FILE), origin)
    files = {name: read_file(name) for name in metadata.tokenizer.file_names}
    with report_damaged_file(f"{origin}: the tokenizer ({', '.join(files)})", _REMEDY):
        try:
            tokenizer = load_tokenizer(metadata.tokenizer, files)
        except UserError as error:
            raise UserError(f"{origin}: {error}; {_REMEDY}") from None
        # JAX would silently clamp an id that is out of range.
        if not tokenizer.matches_vocabulary(metadata.model.vocabulary):
            raise UserError(f"{origin}: the tokenizer is not the one that {CONFIG_FILE} describes; {_REMEDY}")
    return metadata, tokenizer


def read_tensors(path: Path) -> Weights:
    reject_lfs_pointer(path)
    with report_damaged_file(path, _REMEDY):
        return safetensors.numpy.load_file(path)


def _describe_missing_model(directory: Path) -> str:
    message = f"{directory} is not a model directory: it has no {CONFIG_FILE}"
    if (directory / "model" / CONFIG_FILE).is_file():
        return f"{message}; did you mean {directory / 'model'}?"
    is_model_subdirectory = directory.name == "model" and not (directory / RUN_FILE).is_file()
    run_directory = directory.parent if is_model_subdirectory else directory
    if (run_directory / RUN_FILE).is_file():
        return (
            f"the run in {run_directory} has no model until it ends; "
            f"`jaxnmt convert {run_directory} --out DIRECTORY` makes one from a checkpoint"
        )
    return message if directory.exists() else f"there is no model at {directory}"


def load_metadata_and_tokenizer(directory: Path) -> tuple[ModelMetadata, Tokenizer]:
    atomic.finish_update(directory, CONFIG_FILE)
    if not (directory / CONFIG_FILE).is_file():
        raise UserError(_describe_missing_model(directory))

    def read_file(name: str) -> bytes:
        reject_lfs_pointer(directory / name)
        return (directory / name).read_bytes()

    return read_metadata_and_tokenizer(read_file, directory)


def load_model(directory: Path) -> Model:
    """Load a model directory. Its weights are float32, whichever floating-point dtype the file holds."""
    metadata, tokenizer = load_metadata_and_tokenizer(directory)
    weights = read_tensors(directory / WEIGHTS_FILE)
    try:
        check_weights(weights, metadata.model, directory / WEIGHTS_FILE)
    except UserError as error:
        raise UserError(f"{error}; correct {directory / CONFIG_FILE}, or copy the model again") from None
    return Model(metadata, tokenizer, convert_to_float32(weights, directory / WEIGHTS_FILE))


def _list_low_precision_dtypes(directory: Path) -> str:
    """Return the dtypes in the weights file that are narrower than float32, as in "BF16"."""
    with safetensors.safe_open(directory / WEIGHTS_FILE, "numpy") as file:
        dtypes = {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 (not a dict)
    return ",".join(sorted(dtypes - {"F32", "F64"}))


def has_outdated_probe(directory: Path) -> bool:
    """Whether the weights were rounded to 16 bits after the probe was made, so that it cannot match."""
    path = directory / PROBE_FILE
    dtypes = _list_low_precision_dtypes(directory)
    if not dtypes or not path.exists():
        return False
    with report_damaged_file(path, _REMEDY), safetensors.safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get(_PROBE_DTYPES_KEY) != dtypes


def write_probe(probe: Weights, directory: Path) -> None:
    """Add `probe` to a model directory, and record the dtypes of the weights that it was made from."""
    dtypes = _list_low_precision_dtypes(directory)
    metadata = {_PROBE_DTYPES_KEY: dtypes} if dtypes else None
    atomic.write_bytes(directory / PROBE_FILE, safetensors.numpy.save(probe, metadata))


def compute_weights_checksum(directory: Path) -> str:
    with (directory / WEIGHTS_FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_destination(directory: Path) -> None:
    """Raise UserError unless `directory` is absent, empty or a model directory."""
    atomic.finish_update(directory, CONFIG_FILE)
    if not directory.exists():
        return
    if directory.is_dir() and all(map(atomic.is_temporary_path, directory.iterdir())):
        return
    try:
        _parse_metadata((directory / CONFIG_FILE).read_bytes(), directory)
    except (OSError, UserError):
        raise UserError(f"{directory} exists and is not a model directory; choose another --out") from None


def save_model(model: Model, directory: Path, probe: Weights | None = None) -> None:
    """Write `model` and its `probe` to `directory` atomically. Unrelated files there are preserved."""
    check_destination(directory)
    check_weights(model.weights, model.metadata.model, "the model")
    files = serialize_metadata_files(model.metadata, model.tokenizer) | {
        WEIGHTS_FILE: safetensors.numpy.save(model.weights)
    }
    if probe:
        files[PROBE_FILE] = safetensors.numpy.save(probe)
    with atomic.create_directory_atomically(directory, CONFIG_FILE) as temporary_directory:
        for name, content in files.items():
            (temporary_directory / name).write_bytes(content)
        if not probe:  # Delete before the commit, so that the old probe never accompanies the new weights.
            (directory / PROBE_FILE).unlink(missing_ok=True)
