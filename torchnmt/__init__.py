"""Run, export and serve translation models in PyTorch."""

from pathlib import Path
from typing import TYPE_CHECKING, get_args

from nmtcore.inference.engine_names import EngineName

if TYPE_CHECKING:
    from nmtcore.inference.translator import Translator


def load(path: str | Path, device: str | None = None, engine: EngineName = "auto") -> "Translator":
    """Load a model, and return a Translator that runs it in Torch.

    Args:
        path: a model directory, or a file from `torchnmt export`.
        device: a Torch device such as "cpu" or "cuda:1". The default is CUDA if it is available.
        engine: "auto" reads only the weights, and runs them on the fastest kernels for `device`.
            "torchscript" runs the program in an exported file.

    Raises:
        UserError: `path` is not a local model, its files are damaged, or `device` or `engine` is unavailable.
    """
    # Imported lazily, so that the command line starts without importing Torch.
    from nmtcore.errors import UserError, require_local_path
    from torchnmt.runtime.loader import load_translator

    if engine not in get_args(EngineName):
        raise UserError(f"engine must be auto or torchscript, got {engine!r}")
    return load_translator(require_local_path(path), device, engine)
