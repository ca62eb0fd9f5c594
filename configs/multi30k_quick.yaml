# Multi30k English-German in about five minutes on two cores.
data: {dataset: multi30k, source_lang: en, target_lang: de}
tokenizer: {pieces: 5000}
model:
  {width: 128, heads: 4, encoder_layers: 4, decoder_layers: 2, positions: both, dropout: 0.1,
   feed_forward_width: 320, gated: true, activation: swish}
optimizer: {learning_rate: 1.0e-2, warmup: 60, decay: linear}
train: {steps: 1000, batch_tokens: 2048, validate_every: 500, checkpoint_every: 250}
tune:
  space:
    optimizer.learning_rate: {low: 2.0e-3, high: 3.0e-2, log: true}
    optimizer.warmup: {low: 20, high: 300}
    model.dropout: {low: 0.0, high: 0.3}
