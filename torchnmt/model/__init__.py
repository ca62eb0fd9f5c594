"""The Transformer in PyTorch. `jaxnmt/model` is its twin."""
