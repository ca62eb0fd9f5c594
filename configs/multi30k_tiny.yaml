# Transformer-Tiny (Wu et al. 2021) on Multi30k English-German: the architecture for training-speed benchmarks.
data: {dataset: multi30k, source_lang: en, target_lang: de}
tokenizer: {pieces: 8000}
model: {width: 128, feed_forward_width: 256, heads: 4, encoder_layers: 4, decoder_layers: 4, dropout: 0.3}
optimizer: {learning_rate: 6.0e-3, warmup: 200, decay: linear}
train: {steps: 8000, batch_tokens: 2048, validate_every: 1000, checkpoint_every: 1000}
tune:
  space:
    optimizer.learning_rate: {low: 2.0e-3, high: 3.0e-2, log: true}
    optimizer.warmup: {low: 20, high: 300}
    model.dropout: {low: 0.0, high: 0.3}
