# Transformer-base, selected for over 2 million pairs, with train.steps fitted to the corpus.
# It needs a GPU, and is untuned.
tokenizer: {pieces: 32000}
model: {width: 512, feed_forward_width: 2048, heads: 8, encoder_layers: 6, decoder_layers: 6, dropout: 0.1}
optimizer: {learning_rate: 1.0e-3, warmup: 2000, decay: linear}
train: {steps: 100000, batch_tokens: 8192, accumulate: 3, validate_every: 2000, checkpoint_every: 2000, average: 3}
