# The highest-BLEU recipe for Multi30k English-German: bidirectional training, then R-Drop.
# It takes over an hour on two cores.
data: {dataset: multi30k, source_lang: en, target_lang: de}
tokenizer: {pieces: 5000}
augment: {reversed_epochs: 18}
model:
  {width: 128, heads: 4, encoder_layers: 4, decoder_layers: 3, positions: both, dropout: 0.2,
   feed_forward_width: 320, gated: true, activation: swish}
optimizer: {learning_rate: 7.0e-3, warmup: 200, decay: linear}
train:
  {steps: 9000, batch_tokens: 2048, consistency: 1.5, consistency_after: 18,
   validate_every: 1000, checkpoint_every: 250, average: 3}
tune:
  space:
    optimizer.learning_rate: {low: 2.0e-3, high: 3.0e-2, log: true}
    optimizer.warmup: {low: 20, high: 300}
    model.dropout: {low: 0.0, high: 0.3}
