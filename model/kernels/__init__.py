"""Triton kernels, each beside the plain PyTorch twin that is its CPU path and its test oracle."""
