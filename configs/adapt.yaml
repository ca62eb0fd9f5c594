# Fine-tuning. Selected by --init, with train.steps fitted to the corpus.
# The learning rate is relative to each tensor's RMS, so it suits any weight scale.
# Tied embeddings are frozen: training them would lower the probability of every token absent from the corpus.
adapt: {freeze: [embeddings]}
data: {hold_out: 200}
model: {dropout: 0.1, attention_dropout: 0.0}
optimizer: {name: adamw, relative: true, learning_rate: 1.0e-3, warmup: 200, decay: linear, weight_decay: 0}
train: {steps: 1000, batch_tokens: 1024, log_every: 10, validate_every: 1000, checkpoint_every: 1000, keep_checkpoints: 2}
tune:
  space:
    optimizer.learning_rate: {low: 3.0e-4, high: 2.0e-2, log: true}
    model.dropout: {low: 0.0, high: 0.3}
