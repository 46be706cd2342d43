import paddle

from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from benchmarks.timing import Side

tensor = paddle.to_tensor


def weight(array):
    parameter = paddle.create_parameter(array.shape, "float32")
    parameter.set_value(array)
    return parameter


def numpy(value):
    return value.numpy()


def wait(weights):
    pass


def _side(name, kind, arrays, gradient_sets, same_maths, **options):
    weights = [weight(array) for array in arrays]
    optimizer = kind(LR, parameters=weights, grad_clip=paddle.nn.ClipGradByGlobalNorm(CLIP_NORM), **options)
    sets = [[tensor(array) for array in each] for each in gradient_sets]
    sum(each.sum() for each in weights).backward()  # Only a gradient that exists can be set.

    def prepare(number):
        for each, grad in zip(weights, sets[number % len(sets)], strict=True):
            each.grad.copy_(grad)

    return Side(name, prepare, optimizer.step, lambda: [numpy(each) for each in weights], same_maths)


def sides(arrays, gradient_sets):
    optimizers = paddle.optimizer
    return [
        _side("AdamW", optimizers.AdamW, arrays, gradient_sets, True, weight_decay=WEIGHT_DECAY),
        # Paddle's AdamW has no multi-tensor form. Its Adam does less work, which can only favour it.
        _side("Adam(use_multi_tensor=True)", optimizers.Adam, arrays, gradient_sets, False, use_multi_tensor=True),
    ]


def sparse_gradient(table, rows):
    return paddle.grad(paddle.nn.functional.embedding(tensor(rows), table, sparse=True).sum(), table)[0]
