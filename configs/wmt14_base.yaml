# Transformer-base on WMT 2014 English-German, with the batch size and learning-rate schedule of Vaswani et al. (2017).
# It needs a GPU and the `tfds` extra, and has not been trained to completion.
data: {dataset: "tfds:wmt14_translate/de-en", source_lang: en, target_lang: de}
tokenizer: {pieces: 37000}
model: {width: 512, feed_forward_width: 2048, heads: 8, encoder_layers: 6, decoder_layers: 6, dropout: 0.1}
optimizer: {name: adamw, learning_rate: 7.0e-4, warmup: 4000, decay: inverse_sqrt, weight_decay: 0}
train: {steps: 100000, batch_tokens: 12800, accumulate: 2, validate_every: 2000, checkpoint_every: 2000, average: 5}
