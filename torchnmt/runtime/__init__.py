"""Loading a model directory or an export, and running it as an Engine."""
