"""Translation of whole files."""
