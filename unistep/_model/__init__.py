"""The training loop behind `unistep.Model`. Each module uses only those below it.

model          `Model`, `Run` and `Callback`: checks arguments, and puts the parts together
loop           epochs and batches
events         callback events, and their requests to stop or save
checkpointing  the run's state, and its part of a checkpoint
evaluation     `eval` and `predict`
progress_bar   what `train` prints
aggregation    the loss and the metrics over a pass and over the ranks
weights        files and snapshots of the weights
network        the network, its loss and its step, if it has one

`data`, `batches`, `meters`, `history`, `signals` and `output_paths` use no other module here.
"""
