"""Triton kernels and their planners: tensors in, tensors out. Nothing here knows of autograd."""
