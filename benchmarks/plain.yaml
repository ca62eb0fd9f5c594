# A standard Transformer of multi30k_quick's size, for comparing attention variants and for CTranslate2.
data: {dataset: multi30k, source_lang: en, target_lang: de}
tokenizer: {pieces: 5000}
model: {width: 128, feed_forward_width: 512, heads: 4, encoder_layers: 4, decoder_layers: 2, dropout: 0.1}
optimizer: {learning_rate: 6.0e-3, warmup: 100, decay: linear}
train: {steps: 2000, batch_tokens: 2048, validate_every: 500, checkpoint_every: 250}
