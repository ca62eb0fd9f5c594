"""Import of T5 checkpoints: v1.0, v1.1 and Flan-T5."""

import base64

from sentencepiece import sentencepiece_model_pb2

from nmtcore.errors import UserError
from nmtcore.huggingface.checkpoint import Checkpoint, ImportOptions
from nmtcore.huggingface.tensors import Tensors
from nmtcore.languages import Direction, find_language
from nmtcore.model.config import ModelConfig
from nmtcore.model.directory import Model, ModelMetadata, load_tokenizer
from nmtcore.model.tokenizer import SENTENCEPIECE_FILE, TokenizerSpec
from nmtcore.model.weights import Weights, format_names


def import_t5(checkpoint: Checkpoint, options: ImportOptions) -> Model:
    hf_config = checkpoint.config
    require_setting = checkpoint.require_setting
    source_lang = options.source_lang or "en"
    target_lang = options.target_lang or "de"
    # transformers 4 marks v1.1 by tie_word_embeddings=false. transformers 5 sets that key to true in
    # every config that it saves, and marks v1.1 by scale_decoder_outputs=false.
    is_tied = hf_config.get("tie_word_embeddings", True)
    is_v1_0 = hf_config.get("scale_decoder_outputs", is_tied)
    prefix = options.prefix
    if prefix is None:
        prefix = _build_task_prefix(checkpoint, source_lang, target_lang, is_v1_0)
    spec = TokenizerSpec(kind="t5", source_prefix=prefix)
    tokenizer = load_tokenizer(spec, {SENTENCEPIECE_FILE: _read_sentencepiece_model(checkpoint)})
    feed_forward = hf_config.get("feed_forward_proj", "relu")
    pad_id = hf_config.get("pad_token_id", 0)
    activation = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
    config = ModelConfig.parse(
        {
            "width": require_setting("d_model"),
            "feed_forward_width": require_setting("d_ff"),
            "heads": require_setting("num_heads"),
            "head_width": require_setting("d_kv"),
            "encoder_layers": require_setting("num_layers"),
            "decoder_layers": hf_config.get("num_decoder_layers") or require_setting("num_layers"),
            "dropout": hf_config.get("dropout_rate", 0.1),
            "attention_dropout": hf_config.get("dropout_rate", 0.1),
            "norm": "rms",
            "norm_epsilon": hf_config.get("layer_norm_epsilon", 1e-6),
            "activation": checkpoint.map_activation(activation),
            "gated": feed_forward.startswith("gated-"),
            "biases": False,
            "scale_attention": False,
            "scale_embeddings": False,
            "scale_output": is_v1_0,
            "tie_output": is_tied and (is_v1_0 or "lm_head.weight" not in checkpoint.tensors),
            "positions": "relative",
            "relative_buckets": hf_config.get("relative_attention_num_buckets", 32),
            "relative_distance": hf_config.get("relative_attention_max_distance", 128),
            "vocabulary": {
                "source_size": require_setting("vocab_size"),
                "target_size": require_setting("vocab_size"),
                "pad_id": pad_id,
                "start_id": hf_config.get("decoder_start_token_id", pad_id),
                "end_id": hf_config.get("eos_token_id", 1),
                "never_generated": [pad_id],
            },
        }
    )
    metadata = ModelMetadata(directions=(Direction(source_lang, target_lang),), model=config, tokenizer=spec)
    return Model(metadata, tokenizer, _convert_weights(checkpoint.tensors, config))


def _build_task_prefix(checkpoint: Checkpoint, source_lang: str, target_lang: str, is_v1_0: bool) -> str:
    language_names = []
    for code in (source_lang, target_lang):
        if (language := find_language(code)) is None:
            raise UserError(
                f"'{code}' is not an ISO 639 language code; give one, or the task itself as --prefix"
            )
        language_names.append(language.name)
    prefix = f"translate {language_names[0]} to {language_names[1]}: "
    tasks = checkpoint.config.get("task_specific_params") or {}
    trained_prefixes = [task.get("prefix") for name, task in tasks.items() if name.startswith("translation")]
    # T5 v1.0 outputs German for an unknown language pair. Later versions only inherit its task list.
    if is_v1_0 and trained_prefixes and prefix not in trained_prefixes:
        raise UserError(
            f"{checkpoint.name} was not trained on '{prefix}', "
            f"only on {', '.join(map(repr, trained_prefixes))}. "
            "To import it anyway, give that text as --prefix"
        )
    return prefix


def _read_sentencepiece_model(checkpoint: Checkpoint) -> bytes:
    """Return spiece.model, or rebuild it from tokenizer.json, which is all that transformers 5 saves."""
    tokenizer_json = (
        checkpoint.read_json("tokenizer.json") if checkpoint.find_file("tokenizer.json") else None
    )
    if tokenizer_json and (
        added_tokens := [token["content"] for token in tokenizer_json["added_tokens"] if not token["special"]]
    ):
        raise UserError(
            f"{checkpoint.name} has tokens added to its tokenizer, which is not supported: "
            f"{format_names(added_tokens)}"
        )
    if tokenizer_json is None or checkpoint.find_file("spiece.model"):
        return checkpoint.require_file("spiece.model").read_bytes()
    model = sentencepiece_model_pb2.ModelProto()
    piece_types = sentencepiece_model_pb2.ModelProto.SentencePiece
    special_types = {token["content"]: piece_types.CONTROL for token in tokenizer_json["added_tokens"]}
    special_types["<unk>"] = piece_types.UNKNOWN
    for piece, score in tokenizer_json["model"]["vocab"]:
        model.pieces.add(piece=piece, score=score, type=special_types.get(piece, piece_types.NORMAL))
    normalizer = tokenizer_json["normalizer"] or {}
    for step in normalizer.get("normalizers", [normalizer]):
        if step.get("type") == "Precompiled":
            model.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
    return model.SerializeToString()


def _convert_weights(tensors: Tensors, config: ModelConfig) -> Weights:
    tied_names = ["shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    if config.tie_output:
        tied_names.append("lm_head.weight")
    weights = {"embeddings.target": tensors.pop_tied(*tied_names)}
    if not config.tie_output:
        weights["embeddings.output"] = tensors.pop("lm_head.weight")
    # The original checkpoints carry this table, but T5's cross-attention has never used it.
    if (unused_name := "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight") in tensors:
        tensors.pop(unused_name)
    for stack, layer_count in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        bias_name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        weights[f"{stack}.visibility.relative_bias"] = tensors.pop(bias_name)
        weights[f"{stack}.final_norm.gain"] = tensors.pop(f"{stack}.final_layer_norm.weight")
        for index in range(layer_count):
            for name, hf_names in _get_layer_name_map(stack == "decoder", config.gated).items():
                tensor_names = (f"{stack}.block.{index}.layer.{hf_name}.weight" for hf_name in hf_names)
                weights[f"{stack}.layers.{index}.{name}"] = tensors.pop_concatenated(*tensor_names)
    return weights


def _get_layer_name_map(is_decoder: bool, is_gated: bool) -> dict[str, list[str]]:
    """Map a layer's canonical weight names to the Hugging Face modules that are concatenated into each."""
    feed_forward_index = 2 if is_decoder else 1
    names = {
        "self_attention.query_key_value.weight": [f"0.SelfAttention.{part}" for part in "qkv"],
        "self_attention.output.weight": ["0.SelfAttention.o"],
        "self_residual.norm.gain": ["0.layer_norm"],
        "feed_forward.expand.weight": [
            f"{feed_forward_index}.DenseReluDense.{part}"
            for part in (("wi_0", "wi_1") if is_gated else ("wi",))
        ],
        "feed_forward.contract.weight": [f"{feed_forward_index}.DenseReluDense.wo"],
        "feed_forward_residual.norm.gain": [f"{feed_forward_index}.layer_norm"],
    }
    cross_attention_names = {
        "cross_attention.query.weight": ["1.EncDecAttention.q"],
        "cross_attention.key_value.weight": ["1.EncDecAttention.k", "1.EncDecAttention.v"],
        "cross_attention.output.weight": ["1.EncDecAttention.o"],
        "cross_residual.norm.gain": ["1.layer_norm"],
    }
    return names | cross_attention_names if is_decoder else names
