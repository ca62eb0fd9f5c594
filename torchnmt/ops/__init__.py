"""Inference operations and their CPU kernels."""
