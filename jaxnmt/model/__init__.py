"""The Transformer in Flax. `torchnmt/model` is its twin."""
