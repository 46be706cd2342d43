"""Trains a residual network of 64 blocks on the digits, with its layers spread over any number of processes.

UNISTEP_BACKEND=torch mpiexec -n 2 python layer_parallel.py      # or tensorflow, paddle, mindspore
"""

import sys

import numpy as np
from networks import chosen_framework
from sklearn.datasets import load_digits

import unistep
from unistep.clipping import ClipByGlobalNorm
from unistep.metrics import Accuracy
from unistep.optimizers import AdamW, Group
from unistep.parallel import LayerParallel

WIDTH = 32


def main(comm, epochs, steps=64, batches=12):
    framework = chosen_framework()
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))  # Every rank works on the same batches.
    data = [((images[rows] / 16).astype("float32"), labels[rows]) for rows in np.array_split(order, 15)]
    training, validation = data[:batches], data[-1 - batches // 6 :]

    def make_block(index):
        return framework.mlp(WIDTH, WIDTH, WIDTH)

    stack = LayerParallel(make_block, steps, final_time=1.0, comm=comm, levels=3, iterations=(2, 1))
    opening, closing = framework.mlp(64, WIDTH, WIDTH), framework.mlp(WIDTH, WIDTH, 10)
    # Adam moves every block alike, and the coarse levels would soon be a poor likeness of the stack.
    optimizer = AdamW(lr=0.01, grad_clip=ClipByGlobalNorm(1.0), groups=[Group(stack, lr_scale=0.1)])
    model = unistep.Model(
        framework.sequential(opening, stack, closing), framework.cross_entropy, optimizer, [Accuracy()]
    )
    model.train(epochs, training)
    forward, backward = stack.last
    spread = model.eval(validation)

    serial = framework.sequential(opening, stack.to_serial(), closing)  # All ranks take part in the gathering.
    if comm.rank == 0:
        exact = unistep.Model(serial, framework.cross_entropy, metrics=[Accuracy()]).eval(validation)
        for name, figures in (("Layer-parallel", spread), ("Serial", exact)):
            print(f"{name}: validation loss {figures['loss']:.4f}, accuracy {figures['accuracy']:.1%}")
        for name, solve in (("Forward", forward), ("Backward", backward)):
            print(f"{name} residuals:", ", ".join(f"{residual:.1e}" for residual in solve.residuals))
        paths = (f"{stack.critical_path(ranks)} on {ranks} ranks" for ranks in (2, steps // 4))
        print(f"Layer steps on the critical path: {2 * steps} in serial, {', '.join(paths)}")


if __name__ == "__main__":
    main(unistep.parallel.connect(), epochs=int(sys.argv[1]) if sys.argv[1:] else 8)
