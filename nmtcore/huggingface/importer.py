"""Import of Hugging Face checkpoints. It only maps weight names and options onto the twins' architecture."""

from nmtcore.errors import UserError
from nmtcore.huggingface.checkpoint import Checkpoint, ImportOptions
from nmtcore.huggingface.marian import import_marian
from nmtcore.huggingface.t5 import import_t5
from nmtcore.model.directory import Model
from nmtcore.model.weights import check_weights

_IMPORTERS = {"marian": import_marian, "t5": import_t5}


def import_model(
    name_or_path: str,
    source_lang: str | None = None,
    target_lang: str | None = None,
    prefix: str | None = None,
) -> Model:
    """Convert the checkpoint in a directory or on the hub. Raise UserError if it is not supported.

    `prefix` is prepended to each source. By default it is derived from the languages.
    """
    checkpoint = Checkpoint(name_or_path)
    model_type = checkpoint.config.get("model_type")
    if model_type not in _IMPORTERS:
        raise UserError(
            f"{name_or_path} has the architecture '{model_type}'; only 'marian' and 't5' can be imported"
        )
    model = _IMPORTERS[model_type](checkpoint, ImportOptions(source_lang, target_lang, prefix))
    checkpoint.tensors.check_all_consumed()
    check_weights(model.weights, model.metadata.model, name_or_path)
    if not model.tokenizer.matches_vocabulary(model.metadata.model.vocabulary):
        raise UserError(f"{name_or_path}: the tokenizer does not match the model's vocabulary")
    return model
