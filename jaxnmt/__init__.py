"""Train translation models in JAX."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nmtcore.inference.translator import Translator


def load(path: str | Path) -> "Translator":
    """Load the model directory at `path`, and return a Translator that runs it in JAX.

    Raises:
        UserError: `path` is not a local model directory, or its files are damaged.
    """
    # Imported lazily, so that the command line starts without importing JAX.
    from jaxnmt.engine import JaxEngine
    from nmtcore.errors import require_local_path
    from nmtcore.inference.translator import Translator
    from nmtcore.model.directory import load_model

    model = load_model(require_local_path(path))
    return Translator(JaxEngine(model.metadata.model, model.weights), model.metadata, model.tokenizer)
