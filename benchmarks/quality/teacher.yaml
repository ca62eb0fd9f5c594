# The teacher of `benchmarks.quality.distillation`: Multi30k English-German, about half an hour on two cores.
data: {dataset: multi30k, source_lang: en, target_lang: de}
tokenizer: {pieces: 5000}
model:
  {width: 192, heads: 4, encoder_layers: 4, decoder_layers: 4, positions: both, dropout: 0.2,
   feed_forward_width: 480, gated: true, activation: swish}
optimizer: {learning_rate: 6.0e-3, warmup: 150, decay: linear}
train: {steps: 2600, batch_tokens: 2048, validate_every: 2600, checkpoint_every: 500}
