"""Small Hugging Face checkpoints with random weights, built and saved by transformers itself."""

import io
import json
import random

import sentencepiece
import torch
import transformers

from jaxnmt.data.demo_grammar import generate_demo_splits

ENGLISH, GERMAN = map(list, zip(*generate_demo_splits()["valid"], strict=True))


def _train_sentencepiece(path, texts, size, **options):
    """Train a SentencePiece model, save it at `path`, and return its pieces without the special ones."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        vocab_size=size,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [processor.id_to_piece(token_id) for token_id in range(3, processor.vocab_size())]


def _write_vocabulary(path, pieces):
    """Write a vocab.json and return its size. As in opus-mt, ids are not in piece order and <pad> is last."""
    shuffled = random.Random(0).sample(sorted(set(pieces)), len(set(pieces)))
    ids = {piece: token_id for token_id, piece in enumerate(["</s>", "<unk>", *shuffled, "<pad>"])}
    path.write_text(json.dumps(ids))
    return len(ids)


@torch.no_grad()
def _randomize_weights(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "embed_positions" not in name:
            std = 0.3 if parameter.ndim == 2 else 0.1
            parameter.normal_(1.0 if "norm.weight" in name else 0.0, std, generator=generator)
    return model


def build_marian(directory, separate=False, tags=(), languages=("en", "de"), **options):
    directory.mkdir(exist_ok=True)
    source = [*_train_sentencepiece(directory / "source.spm", ENGLISH, 90), *tags]
    target = _train_sentencepiece(directory / "target.spm", GERMAN, 60)
    source_size = _write_vocabulary(directory / "vocab.json", source if separate else source + target)
    target_size = _write_vocabulary(directory / "target_vocab.json", target) if separate else source_size
    transformers.MarianTokenizer(
        *(str(directory / name) for name in ("source.spm", "target.spm", "vocab.json")),
        target_vocab_file=str(directory / "target_vocab.json") if separate else None,
        separate_vocabs=separate,
        source_lang=languages[0],
        target_lang=languages[1],
    ).save_pretrained(directory)
    sizes = {"layers": 2, "ffn_dim": 24, "attention_heads": 2}
    config = transformers.MarianConfig(
        **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in sizes.items()},
        **{"activation_function": "swish", "scale_embedding": True} | options,
        d_model=16,
        max_position_embeddings=128,
        vocab_size=source_size,
        decoder_vocab_size=target_size,
        share_encoder_decoder_embeddings=not separate,
        pad_token_id=target_size - 1,
        decoder_start_token_id=target_size - 1,
    )
    model = _randomize_weights(transformers.MarianMTModel(config))
    model.final_logits_bias.normal_(0, 0.3, generator=torch.Generator().manual_seed(1))
    model.final_logits_bias[0, config.eos_token_id] += 2.3  # So that translations end, at varying lengths.
    model.save_pretrained(directory)
    return model


def build_t5(directory, **options):
    directory.mkdir(exist_ok=True)
    pieces = _train_sentencepiece(
        directory / "spiece.model", ENGLISH + GERMAN, 120, pad_id=0, eos_id=1, unk_id=2, bos_id=-1
    )
    transformers.T5Tokenizer.from_pretrained(directory, extra_ids=2).save_pretrained(directory)
    shape = {"d_model": 16, "d_kv": 4, "num_heads": 3, "d_ff": 24, "num_layers": 2, "num_decoder_layers": 1}
    config = transformers.T5Config(vocab_size=len(pieces) + 5, decoder_start_token_id=0, **shape, **options)
    model = transformers.T5ForConditionalGeneration(config)
    if not config.scale_decoder_outputs:
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
    _randomize_weights(model).save_pretrained(directory)
    return model
