"""A training run on disk: its directory, progress, metrics log and plots. Imports no JAX."""
