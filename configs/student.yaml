# A deep encoder and one decoder layer, for fast decoding.
# `jaxnmt distill` reduces the width to suit the teacher and the corpus, and takes the other sections from the
# automatic recipe.
model:
  {width: 256, heads: 4, encoder_layers: 6, decoder_layers: 1, positions: both, dropout: 0.1,
   feed_forward_width: 640, gated: true, activation: swish}
optimizer: {learning_rate: 3.0e-3, warmup: 1000, decay: linear}
train: {steps: 30000, batch_tokens: 8192, validate_every: 2000, checkpoint_every: 2000}
