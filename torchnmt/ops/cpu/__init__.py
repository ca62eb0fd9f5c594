"""Numba kernels for x86-64 CPUs with AVX2. Property tests hold each to its Torch reference."""
