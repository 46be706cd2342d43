"""The fused engine on a GPU: Triton kernels, generated from a program, over tables of tensors."""
