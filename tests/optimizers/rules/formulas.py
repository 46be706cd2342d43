"""Each rule in float64 NumPy, as its source prints it: nothing is folded, and no code is shared with unistep.

A formula takes the first weight and `steps`, a list of (t, gradient, rate), and yields each new weight. Its
defaults are its source's.
"""

import numpy as np
from numpy import sqrt


def norm(x):
    return sqrt(np.sum(x**2))


def ema(old, new, decay):
    return decay * old + (1 - decay) * new


def decay(w, g, lr, weight_decay, decoupled):
    return (w - lr * weight_decay * w, g) if decoupled else (w, g + weight_decay * w)


def adam_direction(m, v, t, beta_1, beta_2, eps, bias_correction):
    c1, c2 = 1 - beta_1**t, 1 - beta_2**t
    return {
        "moments": m / c1 / (sqrt(v / c2) + eps),
        "rate": sqrt(c2) / c1 * m / (sqrt(v) + eps),
        "none": m / (sqrt(v) + eps),
    }[bias_correction]


def sgd(
    w,
    steps,
    momentum=0,
    weight_decay=0,
    nesterov=False,
    dampening=0,
    decoupled_weight_decay=False,
    lr_in_momentum=False,
):
    b = 0
    for t, g, lr in steps:
        w, g = decay(w, g, lr, weight_decay, decoupled_weight_decay)
        g, lr = (lr * g, 1) if lr_in_momentum else (g, lr)
        b = g if t == 1 else momentum * b + (1 - dampening) * g
        w = w - lr * (g + momentum * b if nesterov else b)
        yield w


def momentum(
    w,
    steps,
    momentum=0.9,
    nesterov=False,
    weight_decay=0,
    dampening=0,
    decoupled_weight_decay=False,
    lr_in_momentum=False,
):
    return sgd(w, steps, momentum, weight_decay, nesterov, dampening, decoupled_weight_decay, lr_in_momentum)


def nesterov_ag(w, steps, momentum=0.9, weight_decay=0):
    v = 0
    for _, g, lr in steps:
        g = g + weight_decay * w
        v = momentum * v - lr * g
        w = w + momentum**2 * v - (1 + momentum) * lr * g
        yield w


def adam(w, steps, beta_1=0.9, beta_2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, bias_correction="moments"):
    m = v = top = 0
    for t, g, lr in steps:
        g = g + weight_decay * w
        m, v = ema(m, g, beta_1), ema(v, g**2, beta_2)
        top = np.maximum(top, v) if amsgrad else v
        w = w - lr * adam_direction(m, top, t, beta_1, beta_2, eps, bias_correction)
        yield w


def adamw(w, steps, beta_1=0.9, beta_2=0.999, eps=1e-8, weight_decay=0.01, amsgrad=False, bias_correction="moments"):
    m = v = top = 0
    for t, g, lr in steps:
        m, v = ema(m, g, beta_1), ema(v, g**2, beta_2)
        top = np.maximum(top, v) if amsgrad else v
        w = w - lr * (adam_direction(m, top, t, beta_1, beta_2, eps, bias_correction) + weight_decay * w)
        yield w


def adamax(
    w, steps, beta_1=0.9, beta_2=0.999, eps=1e-8, weight_decay=0, decoupled_weight_decay=False, eps_placement="gradient"
):
    m = u = 0
    a, b, c = (eps * (eps_placement == place) for place in ("peak", "gradient", "denominator"))
    for t, g, lr in steps:
        w, g = decay(w, g, lr, weight_decay, decoupled_weight_decay)
        m, u = ema(m, g, beta_1), np.maximum(beta_2 * u + a, abs(g) + b)
        w = w - lr * m / ((1 - beta_1**t) * (u + c))
        yield w


def nadam(
    w, steps, beta_1=0.9, beta_2=0.999, eps=1e-8, weight_decay=0, momentum_decay=0.004, decoupled_weight_decay=False
):
    m = v = 0
    for t, g, lr in steps:
        w, g = (w - lr * weight_decay * w, g) if decoupled_weight_decay else (w, g + weight_decay * w)
        mu = beta_1 * (1 - 0.96 ** (np.arange(1, t + 2) * momentum_decay) / 2)
        m, v = ema(m, g, beta_1), ema(v, g**2, beta_2)
        m_hat = mu[-1] * m / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - mu[:-1].prod())
        w = w - lr * m_hat / (sqrt(v / (1 - beta_2**t)) + eps)
        yield w


def radam(w, steps, beta_1=0.9, beta_2=0.999, eps=1e-8, weight_decay=0, decoupled_weight_decay=False):
    m = v = 0
    limit = 2 / (1 - beta_2) - 1
    for t, g, lr in steps:
        w, g = (w - lr * weight_decay * w, g) if decoupled_weight_decay else (w, g + weight_decay * w)
        m, v = ema(m, g, beta_1), ema(v, g**2, beta_2)
        step, rho = m / (1 - beta_1**t), limit - 2 * t * beta_2**t / (1 - beta_2**t)
        if rho > 5:
            r = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
            step = step * r * sqrt(1 - beta_2**t) / (sqrt(v) + eps)
        w = w - lr * step
        yield w


def adabelief(w, steps, beta_1=0.9, beta_2=0.999, eps=1e-16, weight_decay=0, eps_root=1e-16):
    m = s = 0
    for t, g, lr in steps:
        m = ema(m, g, beta_1)
        s = ema(s, (g - m) ** 2, beta_2) + eps_root
        w = w - lr * (m / (1 - beta_1**t) / (sqrt(s / (1 - beta_2**t)) + eps) + weight_decay * w)
        yield w


def ademamix(w, steps, beta_1=0.9, beta_2=0.999, beta_3=0.9999, alpha=5, eps=1e-8, weight_decay=0, warmup_steps=0):
    fast = slow = v = 0
    for t, g, lr in steps:
        a, b = alpha, beta_3
        if t < warmup_steps:
            done, start, end = t / warmup_steps, np.log(beta_1), np.log(beta_3)
            a, b = done * alpha, np.exp(start * end / ((1 - done) * end + done * start))
        fast, slow, v = ema(fast, g, beta_1), ema(slow, g, b), ema(v, g**2, beta_2)
        w = w - lr * ((fast / (1 - beta_1**t) + a * slow) / (sqrt(v / (1 - beta_2**t)) + eps) + weight_decay * w)
        yield w


def adabound(
    w, steps, beta_1=0.9, beta_2=0.999, final_lr=0.1, gamma=1e-3, eps=1e-8, weight_decay=0, amsgrad=False, base_lr=None
):
    m = v = top = 0
    base_lr = base_lr or next(lr for _, _, lr in steps if lr)
    for t, g, lr in steps:
        m, v = ema(m, g, beta_1), ema(v, g**2, beta_2)
        top = np.maximum(top, v) if amsgrad else v
        s, final = lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) / (sqrt(top) + eps), final_lr * lr / base_lr
        s = np.clip(s, final * (1 - 1 / (gamma * t + 1)), final * (1 + 1 / (gamma * t)))
        w = w - s * m - lr * weight_decay * w
        yield w


def adagrad(
    w,
    steps,
    initial_accumulator_value=0,
    eps=1e-10,
    weight_decay=0,
    lr_decay=0,
    decoupled_weight_decay=False,
    eps_in_root=False,
):
    s = initial_accumulator_value
    for t, g, lr in steps:
        w, g = decay(w, g, lr, weight_decay, decoupled_weight_decay)
        s = s + g**2
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s + eps) if eps_in_root else sqrt(s) + eps)
        yield w


def ftrl(
    w,
    steps,
    lr_power=-0.5,
    initial_accumulator_value=0.1,
    l1_regularization_strength=0,
    l2_regularization_strength=0,
    beta=0,
    l2_shrinkage_regularization_strength=0,
    weight_decay=0,
    decoupled_weight_decay=False,
):
    n, z, l1, l2 = initial_accumulator_value, 0, l1_regularization_strength, l2_regularization_strength
    for _, g, lr in steps:
        w, g = decay(w, g, lr, weight_decay, decoupled_weight_decay)
        sigma = ((n + g**2) ** -lr_power - n**-lr_power) / lr
        n, z = n + g**2, z + g + 2 * l2_shrinkage_regularization_strength * w - sigma * w
        w = np.where(abs(z) <= l1, 0, (np.sign(z) * l1 - z) / ((beta + n**-lr_power) / lr + 2 * l2))
        yield w


def rmsprop(
    w,
    steps,
    rho=0.99,
    momentum=0,
    eps=1e-8,
    centered=False,
    weight_decay=0,
    decoupled_weight_decay=False,
    eps_in_root=False,
    lr_in_momentum=False,
    initial_variance=0,
):
    m, v, b = 0, initial_variance, 0
    for _, g, lr in steps:
        w, g = decay(w, g, lr, weight_decay, decoupled_weight_decay)
        inner, lr = (lr, 1) if lr_in_momentum else (1, lr)
        m, v = ema(m, g, rho) if centered else 0, ema(v, g**2, rho)
        b = momentum * b + inner * g / (sqrt(v - m**2 + eps) if eps_in_root else sqrt(v - m**2) + eps)
        w = w - lr * b
        yield w


def rmsprop_graves(w, steps, rho=0.95, momentum=0.9, eps=1e-4, weight_decay=0):
    n = a = d = 0
    for _, g, lr in steps:
        g = g + weight_decay * w
        n, a = ema(n, g**2, rho), ema(a, g, rho)
        d = momentum * d - lr * g / sqrt(n - a**2 + eps)
        w = w + d
        yield w


def adadelta(w, steps, rho=0.9, eps=1e-6, weight_decay=0, decoupled_weight_decay=False):
    u = v = 0
    for _, g, lr in steps:
        w, g = decay(w, g, lr, weight_decay, decoupled_weight_decay)
        v = ema(v, g**2, rho)
        d = sqrt(u + eps) / sqrt(v + eps) * g
        u, w = ema(u, d**2, rho), w - lr * d
        yield w


def smorms3(w, steps, eps=1e-16, weight_decay=0):
    a, s, memory = 0, 0, 1
    for _, g, lr in steps:
        g, b = g + weight_decay * w, memory / (memory + 1)
        a, s = ema(a, g, b), ema(s, g**2, b)
        x = a**2 / (s + eps)
        w, memory = w - g * np.minimum(x, lr) / (sqrt(s) + eps), 1 + memory * (1 - x)
        yield w


def msvag(w, steps, beta=0.9, weight_decay=0):
    m = v = 0
    for t, g, lr in steps:
        m, v = ema(m, g, beta), ema(v, g**2, beta)
        m_hat, v_hat = m / (1 - beta**t), v / (1 - beta**t)
        rho = min((1 - beta) * (1 + beta**t) / ((1 + beta) * (1 - beta**t)), 0.9999)
        factor = np.clip(m_hat**2 / (m_hat**2 + rho * (v_hat - m_hat**2) / (1 - rho)), 0, 1)
        w = w - lr * (m_hat * factor + weight_decay * w)
        yield w


def lion(w, steps, beta_1=0.9, beta_2=0.99, weight_decay=0):
    m = 0
    for _, g, lr in steps:
        w, m = w - lr * (np.sign(ema(m, g, beta_1)) + weight_decay * w), ema(m, g, beta_2)
        yield w


def lamb(w, steps, beta_1=0.9, beta_2=0.999, eps=1e-6, weight_decay=0, decoupled_weight_decay=False, trust_ratio=True):
    m = v = 0
    for t, g, lr in steps:
        m, v = ema(m, g, beta_1), ema(v, g**2, beta_2)
        u = m / (1 - beta_1**t) / (sqrt(v / (1 - beta_2**t)) + eps)
        w, u = decay(w, u, lr, weight_decay, decoupled_weight_decay)
        w = w - lr * (norm(w) / norm(u) if trust_ratio else 1) * u
        yield w


def lars(w, steps, momentum=0.9, weight_decay=0, trust_coefficient=1e-3, eps=0, nesterov=False, trust_ratio=True):
    b = 0
    for _, g, lr in steps:
        g = g + weight_decay * w
        u = lr * g * (trust_coefficient * norm(w) / (norm(g) + eps) if trust_ratio else 1)
        b = momentum * b + u
        w = w - (u + momentum * b if nesterov else b)
        yield w


def adafactor(w, steps, beta_2_decay=-0.8, eps=None, min_scale=1e-3, clip_threshold=1, weight_decay=0):
    rows = columns = v = 0
    eps = eps or np.finfo(float).eps
    for t, g, lr in steps:
        beta_2 = 1 - t**beta_2_decay
        if w.ndim > 1:
            rows = ema(rows, np.mean(g**2, -1, keepdims=True), beta_2)
            columns = ema(columns, np.mean(g**2, -2, keepdims=True), beta_2)
            v = rows @ columns / np.maximum(rows.mean(-2, keepdims=True), eps)
        else:
            v = ema(v, g**2, beta_2)
        u = g / sqrt(np.maximum(v, eps**2))
        u = u / max(1, sqrt(np.mean(u**2)) / clip_threshold)
        w = w - lr * weight_decay * w - max(min_scale, sqrt(np.mean(w**2))) * min(lr, t**-0.5) * u
        yield w


def muon(
    w,
    steps,
    weight_decay=0.1,
    momentum=0.95,
    nesterov=True,
    ns_coefficients=(3.4445, -4.775, 2.0315),
    eps=1e-7,
    ns_steps=5,
    adjust_lr_fn="original",
    adamw=False,
    beta_1=0.9,
    beta_2=0.999,
    adamw_eps=1e-8,
):
    if adamw or w.ndim != 2:
        yield from _adamw(w, steps, beta_1, beta_2, adamw_eps, weight_decay)
        return
    m, (a, b, c), (rows, columns) = 0, ns_coefficients, w.shape
    scale = sqrt(max(1, rows / columns)) if adjust_lr_fn == "original" else 0.2 * sqrt(max(rows, columns))
    for _, g, lr in steps:
        m = ema(m, g, momentum)
        x = ema(m, g, momentum) if nesterov else m
        # The iteration is a polynomial in the singular values, so this takes no product of matrices for it.
        left, s, right = np.linalg.svd(x / max(norm(x), eps), full_matrices=False)
        for _ in range(ns_steps):
            s = a * s + b * s**3 + c * s**5
        w = w - lr * (weight_decay * w + scale * (left * s) @ right)
        yield w


_adamw = adamw


def schedule_free_points(
    w, steps, beta_1=0.9, beta_2=0.999, eps=1e-8, weight_decay=0, warmup_steps=0, r=0, weight_lr_power=2
):
    """Yields the point of training and the average, which it keeps explicitly."""
    x = z = w
    v = total = top = 0
    for t, g, lr in steps:
        lr = lr * min(1, t / max(warmup_steps, 1))
        v, top = ema(v, g**2, beta_2), max(top, lr)
        z = z - lr * (g / (sqrt(v / (1 - beta_2**t)) + eps) + weight_decay * w)
        share = t**r * top**weight_lr_power
        total += share
        x = x + (z - x) * (share / total if total else 0)
        w = beta_1 * x + (1 - beta_1) * z
        yield w, x


def schedule_free(w, steps, **arguments):
    return (w for w, _ in schedule_free_points(w, steps, **arguments))


schedule_free.__wrapped__ = schedule_free_points  # For its signature.
