"""The files of a Hugging Face checkpoint, in a directory or on the hub."""

import functools
import json
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import huggingface_hub.errors
import ml_dtypes  # noqa: F401 (It registers bfloat16 with NumPy, which safetensors needs.)
import numpy as np

from nmtcore.errors import UserError
from nmtcore.huggingface.tensors import Tensors
from nmtcore.model.directory import read_tensors
from nmtcore.model.weights import Weights

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "swish": "swish",
    "silu": "swish",
}


class ImportOptions(NamedTuple):
    """The user's options for an import. None selects the checkpoint's value."""

    source_lang: str | None
    target_lang: str | None
    prefix: str | None


class Checkpoint:
    def __init__(self, name_or_path: str) -> None:
        self.name = name_or_path
        self.config: dict[str, Any] = {}
        self._is_offline = False
        # Read the raw JSON, because transformers rewrites some keys on loading.
        self.config = self.read_json("config.json")

    def find_file(self, file_name: str) -> Path | None:
        """Return the local path of `file_name`, or None if the checkpoint has no such file.

        Files are downloaded on demand, so an unsupported model is rejected after only its config.
        """
        if Path(self.name).exists():
            return Path(self.name, file_name) if Path(self.name, file_name).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file_name))
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            return None
        except huggingface_hub.errors.HFValidationError:
            raise UserError(
                f"there is no directory {self.name}, nor is that the name of a model on the hub"
            ) from None
        except (OSError, ValueError) as error:
            if self.config and isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError):
                # Offline with a cached config.json: treat a file that is not cached as absent.
                self._is_offline = True
                return None
            reason = str(error.__cause__ or error).strip().splitlines()[0]
            raise UserError(
                f"{self.name} is not a local directory, "
                f"and downloading its {file_name} from the hub failed: {reason}"
            ) from None

    def require_file(self, file_name: str) -> Path:
        if path := self.find_file(file_name):
            return path
        raise UserError(
            f"{self.name} is not a complete Hugging Face checkpoint: it has no {file_name}{self._cache_note}"
        )

    @property
    def _cache_note(self) -> str:
        return " in the cache, and the hub cannot be reached" if self._is_offline else ""

    def read_json(self, file_name: str) -> dict[str, Any]:
        try:
            values = json.loads(self.require_file(file_name).read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise UserError(f"{self.name}: {file_name} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise UserError(f"{self.name}: {file_name} is not a JSON object")
        return values

    def require_setting(self, key: str) -> Any:
        if self.config.get(key) is None:
            raise UserError(f"{self.name}: config.json lacks {key}")
        return self.config[key]

    def map_activation(self, name: str) -> str:
        """Return the value of `model.activation` for transformers' activation `name`."""
        if name not in _ACTIVATIONS:
            raise UserError(f"{self.name} uses the activation '{name}'; supported: {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    @functools.cached_property
    def tensors(self) -> Tensors:
        """The weights, from safetensors or else a .bin file. Either may be sharded."""
        readers = {"model.safetensors": read_tensors, "pytorch_model.bin": _read_torch_file}
        for file_name, read_weights in readers.items():
            if path := self.find_file(file_name):
                return Tensors(read_weights(path), self.name)
            if self.find_file(f"{file_name}.index.json"):
                weight_map = self.read_json(f"{file_name}.index.json").get("weight_map", {})
                weights: Weights = {}
                for shard in sorted(set(weight_map.values())):
                    weights |= read_weights(self.require_file(shard))
                return Tensors(weights, self.name)
        raise UserError(f"{self.name} has neither model.safetensors nor pytorch_model.bin{self._cache_note}")


def _read_torch_file(path: Path) -> Weights:
    import torch  # nmtcore's only framework import, deferred until a .bin file is read.

    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {name: np.asarray(tensor.detach().float()) for name, tensor in tensors.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, KeyError):
        raise UserError(f"{path} is damaged, or holds more than tensors; code in it is never run") from None
