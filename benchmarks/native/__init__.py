"""Each framework's own AdamW with a global-norm clip, in every setting that could be its fastest.

A module gives `weight`, `tensor`, `numpy`, `wait` and `sides(arrays, gradient_sets)`; and `sparse_gradient`
where the framework has them.
"""

LR, WEIGHT_DECAY, CLIP_NORM = 1e-3, 0.01, 1.0
