"""Beam search, sampling and lexical constraints in JAX. `torchnmt/search` is its twin."""
