"""Conversion of Hugging Face checkpoints (Marian, T5) to the model format."""
