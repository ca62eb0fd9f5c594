"""Beam search, sampling and lexical constraints in PyTorch. `jaxnmt/search` is its twin."""
