import itertools

import mindspore
from mindspore import nn, ops

from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from benchmarks.timing import Side

ops.ones(2) * 2  # Under NumPy 2, clip_by_global_norm fails if it is the first operation to run.
tensor = mindspore.Tensor
_names = itertools.count()


def weight(array):
    return mindspore.Parameter(tensor(array), name=f"weight_{next(_names)}")


def numpy(value):
    return value.asnumpy()


def wait(weights):
    weights[-1].data_ptr()  # Eager operations are queued, and this waits for the queue.


def _side(name, wrap, arrays, gradient_sets):
    weights = [weight(array) for array in arrays]
    optimizer = nn.AdamWeightDecay(weights, LR, weight_decay=WEIGHT_DECAY)
    sets = [tuple(tensor(array) for array in each) for each in gradient_sets]
    current = []

    @wrap
    def apply(*grads):  # A tuple would be a constant, for which jit compiles afresh.
        return optimizer(ops.clip_by_global_norm(grads, CLIP_NORM))

    def prepare(number):
        current[:] = [tuple(grad * 1 for grad in sets[number % len(sets)])]  # New tensors, as on unistep's side.
        wait(current[0])

    def update():
        apply(*current[0])
        wait(weights)

    # AdamWeightDecay has no bias correction.
    return Side(name, prepare, update, lambda: [numpy(each) for each in weights], same_maths=False)


def sides(arrays, gradient_sets):
    found = [_side("AdamWeightDecay, eager", lambda function: function, arrays, gradient_sets)]
    if len(arrays) < 1000:  # Compiling for 1,000 tensors takes minutes.
        found.append(_side("AdamWeightDecay under jit", mindspore.jit, arrays, gradient_sets))
    return found
