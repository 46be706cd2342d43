"""The fused engine: one generated, vectorised loop over all tensors, in place on their CPU memory."""
