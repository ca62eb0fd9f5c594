"""The framework-neutral model format: config, weights, tokenizer and the model directory."""
