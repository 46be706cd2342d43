"""The models whose updates are timed, as lists of shapes."""


def _transformer(width, layers, vocabulary):
    attention = [(3 * width, width), (3 * width,), (width, width), (width,)]
    feed_forward = [(4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    return [(vocabulary, width)] + (attention + feed_forward + [(width,)] * 4) * layers


SIZES = {
    "small": [(256, 128), (256,), (256, 256), (256,), (10, 256), (10,)],  # 6 tensors, 0.1M weights
    "many": [(63, 63), (63,)] * 500,  # 1,000 tensors, 2M weights
    "large": _transformer(512, 6, 12_000),  # 73 tensors, 25M weights
}
GPU_SIZES = SIZES | {"large": _transformer(768, 12, 20_000)}  # 145 tensors, 100M weights
