"""Strategies: one class for each way in which a step is spread over processes and devices.

| Strategy | Each rank has | Gradients are combined by |
|---|---|---|
| `SingleProcess` | Everything | Nothing |
| `DataParallel` | The whole model, and its own batches | One all-reduce for each update |
| `DDP` | The same, in a framework's wrapper | The same all-reduce, with the wrapper's switched off |
| `FSDP` | A shard of each weight | FSDP2's reduce-scatter, in the backward pass |

Three more wrap one of those:

| Strategy | Adds |
|---|---|
| `ZeRO` | Each rank keeps and updates only a partition of the optimizer's state |
| `TFDistribute` | Each process splits its batch among its devices |
| `Pipeline` | The ranks of a `LayerParallel` hold different layers, and share their batches |

`base.Strategy` lists the hooks, and `select` chooses. A strategy takes and returns values, and never sees the step.
"""
