"""Runs traced programs on real tensors.

A plan (`plan.py`) takes one `Task` for each weight (`tasks.py`). It chooses each one's engine (`dispatch.py`), puts its
state where that engine needs it (`state.py`), and groups the tasks into runners (`runner.py`). On each update it
validates the weights and gradients (`inputs.py`), computes the global reductions over all runners, and has them write.

There are two engines. The fused engine (`kernels/`) generates CPU and GPU kernels. The ops engine (`ops/`) calls the
framework's own operations, and takes whatever a kernel cannot.
"""
