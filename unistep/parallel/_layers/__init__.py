"""Layer-parallel training: a residual stack spread over ranks, and solved by multigrid."""
