# A synthetic English-German grammar: about a minute on two cores, with nothing to download.
data: {dataset: demo}
tokenizer: {pieces: 600}
model: {width: 64, feed_forward_width: 256, heads: 4, encoder_layers: 2, decoder_layers: 2, dropout: 0.05}
optimizer: {learning_rate: 8.0e-3, warmup: 60, decay: inverse_sqrt}
train: {steps: 600, batch_tokens: 1024, validate_every: 200, checkpoint_every: 100, average: 3}
tune:
  space:
    optimizer.learning_rate: {low: 1.0e-3, high: 3.0e-2, log: true}
    optimizer.warmup: {low: 10, high: 100}
