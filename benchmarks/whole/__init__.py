"""A whole step of AdamW with a global-norm clip, against loops written by hand. Every side reads its loss.

A module `with_<framework>` gives `MODELS` (functions that make the same weights each time), `tensor`, `loss_fn`,
`weights(model)` and `LOOPS`. The first loop is the one that most users write; the fastest of all is the one to beat.
"""
