"""The command-line code that `jaxnmt` and `torchnmt` share."""
