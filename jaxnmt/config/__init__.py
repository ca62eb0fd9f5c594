"""The training config: its schema, recipe files and the automatic recipe. Imports no JAX."""
