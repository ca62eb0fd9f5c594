"""The code that `jaxnmt` and `torchnmt` share. Importing it imports neither JAX nor Torch."""
