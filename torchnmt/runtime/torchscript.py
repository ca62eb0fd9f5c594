"""The TorchScript archive: the only calls of Torch's compiler and loader, and a reader that runs no code."""

import collections
import contextlib
import io
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch

# Torch 2.16 has withdrawn the public names of these three.
from torch.jit._script import script
from torch.jit._serialization import load, save

from nmtcore.model.config import ModelConfig
from nmtcore.model.weights import get_weight_shapes
from torchnmt.runtime.inference_module import InferenceModule
from torchnmt.runtime.quantization import (
    PackedLinear,
    StoredTensor,
    StoredWeights,
    build_inference_model,
    is_matrix,
)

# TorchScript compiles only what `forward` calls, and the methods that are marked for export.
torch.jit.export(InferenceModule.score)
torch.jit.export(InferenceModule.trace)
torch.jit.export(PackedLinear.__getstate__)
torch.jit.export(PackedLinear.__setstate__)

_STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "BFloat16Storage": torch.bfloat16,
    "CharStorage": torch.int8,
    "LongStorage": torch.int64,
}


@contextlib.contextmanager
def _ignore_deprecation() -> Iterator[None]:
    """Temporarily hide Torch's deprecation warnings for TorchScript, on which users cannot act."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="`torch.jit")
        yield


def compile_archive(config: ModelConfig, weights: StoredWeights, extra_files: dict[str, bytes]) -> bytes:
    """Compile the model and its search, and return the archive without its debug information."""
    module = InferenceModule(build_inference_model(config, dict(weights), PackedLinear), config).eval()
    debug_archive, archive = io.BytesIO(), io.BytesIO()
    with _ignore_deprecation():
        save(script(module), debug_archive, _extra_files=extra_files)
    with zipfile.ZipFile(debug_archive) as reader, zipfile.ZipFile(archive, "w") as writer:
        for entry in reader.infolist():
            if not entry.filename.endswith(".debug_pkl"):  # These contain local source paths.
                writer.writestr(entry.filename, reader.read(entry), entry.compress_type)
    return archive.getvalue()


def load_program(file: BinaryIO, device: torch.device | str = "cpu") -> Any:
    """Load the archive's own code, which has the interface of InferenceModule."""
    file.seek(0)
    with _ignore_deprecation():
        return load(file, map_location=device)


class _ModuleState:
    """Stands for any class of the archive. `state` is a dict of attributes, or a PackedLinear's tuple."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _rebuild_tensor(storage: torch.Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> torch.Tensor:
    return storage.as_strided(shape, strides, offset)


class _DataUnpickler(pickle.Unpickler):
    """Resolves only the few names that describe data, so the pickle can call nothing else."""

    def __init__(self, archive: zipfile.ZipFile, root: str) -> None:
        super().__init__(io.BytesIO(archive.read(f"{root}/data.pkl")))
        self._archive, self._root = archive, root
        self._storages: dict[str, torch.Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__":
            return _ModuleState
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _rebuild_tensor
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch.jit._pickle", "build_intlist"):
            return list
        raise pickle.UnpicklingError(f"data.pkl refers to {module}.{name}, which is not data")

    def persistent_load(self, identifier: Any) -> torch.Tensor:
        _, dtype, key, _, _ = identifier
        if key not in self._storages:
            content = bytearray(self._archive.read(f"{self._root}/data/{key}"))
            self._storages[key] = (
                torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
            )
        return self._storages[key]


def read_weights(archive: zipfile.ZipFile, root: str, config: ModelConfig) -> StoredWeights:
    """Read the weights of an export of any release. Their modules' names are those of the weights."""
    model = _DataUnpickler(archive, root).load().state["model"]

    def find_tensor(name: str) -> StoredTensor:
        *module_names, attribute = name.replace("embeddings.output_bias", "embeddings.projection.bias").split(
            "."
        )
        module = model
        for module_name in module_names:
            module = module.state[module_name]
        if isinstance(module.state, tuple):
            values, scales, bias = module.state
            return StoredTensor(values, scales) if attribute == "weight" else StoredTensor(bias)
        value = module.state[attribute]
        return (
            StoredTensor(value.state["values"], value.state["scales"])
            if is_matrix(name)
            else StoredTensor(value)
        )

    return {name: find_tensor(name) for name in get_weight_shapes(config)}
