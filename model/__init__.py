"""The GPT, its loss and its kernels."""
