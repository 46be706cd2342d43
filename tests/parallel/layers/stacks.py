"""The stack of `tanh.py`, and others, in each framework's own layers."""

import numpy as np

from unistep import WithGrad, named_weights
from unistep.parallel import LayerParallel


def module(framework, function, dtype="float32", **members):
    made = framework.module(function, **members)
    if framework.name == "tensorflow":
        made.dtype_policy = dtype
    return made


def tanh_block(framework, layer, dtype="float32"):
    tanh = framework.library.tanh
    return module(framework, lambda self, u: tanh(self.dense(u)), dtype, dense=framework.dense(*layer, dtype))


def tanh_stack(framework, layers, final_time, dtype="float32", **options):
    return LayerParallel(lambda index: tanh_block(framework, layers[index], dtype), len(layers), final_time, **options)


def noisy_block(framework, layer, rate=0.25):
    """With BatchNorm and dropout."""
    members = {"norm": framework.batch_norm(len(layer[1])), "dense": framework.dense(*layer)}
    tanh = framework.library.tanh
    return module(
        framework, lambda self, u: self.drop(tanh(self.dense(self.norm(u)))), drop=framework.dropout(rate), **members
    )


def drawn_dense(framework, width):
    """With the framework's own random weights, which Keras makes in the first call."""
    if framework.name == "tensorflow":
        import keras

        return keras.layers.Dense(width)
    nn = __import__(framework.name).nn
    return (nn.Dense if framework.name == "mindspore" else nn.Linear)(width, width)


def seed(framework, number):
    if framework.name == "tensorflow":
        import keras

        keras.utils.set_random_seed(number)
    else:
        name = {"torch": "manual_seed", "paddle": "seed", "mindspore": "set_seed"}[framework.name]
        getattr(__import__(framework.name), name)(number)


def blocks_of(stack):
    return {index: stack.blocks[str(index)] for index in stack.local_layers}


def passes(framework, stack, data, target, dtype="float32"):
    """As `tanh.exact`, with this rank's layers. A shift of the input stands in for an opening layer."""
    shift = framework.weight(np.zeros_like(data), dtype)

    def forward(self, data, target):
        output = self.stack(data + self.shift)
        return framework.sum((output - target) ** 2) / 2, output

    net = module(framework, forward, dtype, stack=stack, shift=shift)
    (_, output), grads = WithGrad(net, has_aux=True).value_and_grad(data.astype(dtype), target.astype(dtype))
    trained = WithGrad(net).train_weights
    names = {id(weight): name for name, weight in named_weights(net).items()}
    found = {names[id(weight)]: framework.numpy(grad) for weight, grad in zip(trained, grads, strict=True)}
    kernel, by_layer = "kernel" if framework.name == "tensorflow" else "weight", {}
    for index in getattr(stack, "local_layers", range(len(stack.blocks))):
        weight, bias = (found[f"stack.blocks.{index}.dense.{name}"] for name in (kernel, "bias"))
        by_layer[index] = [weight.T if framework.name in ("tensorflow", "paddle") else weight, bias]
    return framework.numpy(output), found["shift"], by_layer


def trains(framework, model, data):
    """The output in training mode, without gradients."""
    tensor = framework.tensor(data)
    if framework.name == "tensorflow":
        return framework.numpy(model(tensor, training=True))
    framework.set_training(model, True)
    return framework.numpy(model(tensor))


def arrays(framework, net):
    return {name: framework.numpy(weight) for name, weight in named_weights(net).items()}
