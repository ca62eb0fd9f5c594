# IWSLT 2017 TED talks, English-German, on one GPU. It has not been trained to completion.
data: {dataset: iwslt17, source_lang: en, target_lang: de}
tokenizer: {pieces: 20000}
augment: {word_dropout: 0.1}
model:
  {width: 512, feed_forward_width: 1024, heads: 4, encoder_layers: 6, decoder_layers: 6, dropout: 0.3, attention_dropout: 0.2}
optimizer: {learning_rate: 2.0e-3, warmup: 1000, decay: linear}
train: {steps: 30000, batch_tokens: 8192, label_smoothing: 0.1, validate_every: 1000, checkpoint_every: 1000, average: 5}
