# Selected for up to 100,000 pairs, with train.steps fitted to the corpus. Derived from `multi30k`.
tokenizer: {pieces: 5000}
augment: {reversed_epochs: 12}
model:
  {width: 128, heads: 4, encoder_layers: 4, decoder_layers: 3, positions: both, dropout: 0.2,
   feed_forward_width: 320, gated: true, activation: swish}
optimizer: {learning_rate: 7.0e-3, warmup: 200, decay: linear}
train:
  {steps: 4000, batch_tokens: 2048, consistency: 1.5, consistency_after: 12,
   validate_every: 1000, checkpoint_every: 1000, average: 2}
tune:
  space:
    optimizer.learning_rate: {low: 2.0e-3, high: 3.0e-2, log: true}
    optimizer.warmup: {low: 20, high: 300}
    model.dropout: {low: 0.0, high: 0.3}
