"""Float64 NumPy versions of the maths, written from the papers and sharing no code with unistep."""

import numpy as np


def mlp_arrays(seed=0, sizes=(4, 6, 3)):
    random = np.random.default_rng(seed)
    inputs, hidden, outputs = sizes
    shapes = [(hidden, inputs), (hidden,), (outputs, hidden), (outputs,)]
    return [(0.5 * random.normal(size=shape)).astype("float32").astype("float64") for shape in shapes]


def batch(seed=0, size=8, sizes=(4, 6, 3)):
    random = np.random.default_rng(1000 + seed)
    return random.normal(size=(size, sizes[0])), random.normal(size=(size, sizes[-1]))


def mlp_loss_and_grads(arrays, data, label):
    """The mean squared error of dense, tanh, dense, and its gradients, by hand."""
    w1, b1, w2, b2 = arrays
    hidden = np.tanh(data @ w1.T + b1)
    error = hidden @ w2.T + b2 - label
    d_output = 2 * error / error.size
    d_hidden = d_output @ w2 * (1 - hidden**2)
    return np.mean(error**2), [d_hidden.T @ data, d_hidden.sum(0), d_output.T @ hidden, d_output.sum(0)]


def global_norm(grads):
    return np.sqrt(sum(np.sum(np.square(grad, dtype="float64")) for grad in grads))


def clip_by_global_norm(grads, limit):
    return [grad * min(1, limit / global_norm(grads)) for grad in grads]


class AdamW:
    def __init__(self, lr, weight_decay, beta_1=0.9, beta_2=0.999, eps=1e-8):
        self.lr, self.weight_decay, self.beta_1, self.beta_2, self.eps = lr, weight_decay, beta_1, beta_2, eps
        self.t, self.m, self.v = 0, {}, {}

    def step(self, weights, grads):
        self.t += 1
        new = []
        for i, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
            self.m[i] = self.beta_1 * self.m.get(i, 0) + (1 - self.beta_1) * grad
            self.v[i] = self.beta_2 * self.v.get(i, 0) + (1 - self.beta_2) * grad**2
            m_hat, v_hat = self.m[i] / (1 - self.beta_1**self.t), self.v[i] / (1 - self.beta_2**self.t)
            new.append(weight - self.lr * (m_hat / (np.sqrt(v_hat) + self.eps) + self.weight_decay * weight))
        return new


def relative_error(found, expected):
    """The largest error in any array, as a fraction of that array's largest element."""
    return max(
        np.abs(np.asarray(a, np.result_type(a, "float64")) - b).max(initial=0) / max(np.abs(b).max(initial=0), 1e-300)
        for a, b in zip(found, expected, strict=True)
    )
