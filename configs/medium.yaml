# Selected for up to 2 million pairs, with train.steps fitted to the corpus. Untuned; a GPU is recommended.
tokenizer: {pieces: 16000}
model: {width: 384, feed_forward_width: 1536, heads: 6, encoder_layers: 6, decoder_layers: 3, dropout: 0.2}
optimizer: {learning_rate: 2.0e-3, warmup: 1000, decay: linear}
train: {steps: 30000, batch_tokens: 8192, validate_every: 2000, checkpoint_every: 2000, average: 3}
