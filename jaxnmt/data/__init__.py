"""From corpora to packed training batches. Imports no JAX."""
