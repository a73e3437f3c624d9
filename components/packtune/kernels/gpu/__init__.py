"""Triton kernels, and the autograd functions around them."""
