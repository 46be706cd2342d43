"""A whole step on JAX, against the two usual ways to write one with optax. Every side waits for its loss."""

import numpy as np

from benchmarks import timing
from benchmarks.native import CLIP_NORM, LR, WEIGHT_DECAY
from benchmarks.suites import clipped_adamw
from unistep import TrainOneStep, WithLoss

CHECKED_STEPS, TOLERANCE = 5, 1e-4
NNX, BY_HAND, AS_OPTAX = "`nnx.jit`", "`jax.jit`, donating", "`as_optax` in that"


def sides_for(make, batch):
    import jax
    import optax
    from flax import nnx

    from unistep.backends.jax import as_optax

    native = optax.chain(optax.clip_by_global_norm(CLIP_NORM), optax.adamw(LR, weight_decay=WEIGHT_DECAY))

    def loss_fn(scores, labels):
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    def side(name, update, params):
        return timing.Side(name, lambda number: None, update, lambda: list(map(np.array, jax.tree.leaves(params()))))

    def ours():
        model = make()
        step = TrainOneStep(WithLoss(model, loss_fn), clipped_adamw())
        return side("unistep", lambda: step(*batch), lambda: nnx.state(model))

    def with_nnx():
        model = make()
        optimizer = nnx.Optimizer(model, native, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, data, labels):
            loss, grads = nnx.value_and_grad(lambda model: loss_fn(model(data), labels))(model)
            optimizer.update(model, grads)
            return loss

        return side(NNX, lambda: float(step(model, optimizer, *batch)), lambda: nnx.state(model))

    def by_hand(name, transformation):
        graph, params = nnx.split(make())
        params = nnx.to_pure_dict(params)  # JAX flattens plain dicts without running any Python.
        carried = [params, transformation.init(params)]

        @jax.jit(donate_argnums=(0, 1))
        def step(params, state, data, labels):
            loss, grads = jax.value_and_grad(lambda params: loss_fn(nnx.merge(graph, params)(data), labels))(params)
            updates, state = transformation.update(grads, state, params)
            return loss, optax.apply_updates(params, updates), state

        def update():
            loss, *carried[:] = step(*carried, *batch)
            return float(loss)

        return side(name, update, lambda: carried[0])

    return [ours(), with_nnx(), by_hand(BY_HAND, native), by_hand(AS_OPTAX, as_optax(clipped_adamw()))]


def _largest_difference(sides):
    import jax

    # A GPU's default products have ten bits, which Adam turns into differences as large as the rate.
    with jax.default_matmul_precision("highest" if jax.default_backend() != "cpu" else None):
        for side in sides:
            for _ in range(CHECKED_STEPS):
                side.update()
    first, *others = (side.weights() for side in sides)
    return max(np.abs(a - b).max() for other in others for a, b in zip(first, other, strict=True))


def jax_steps(options):
    from benchmarks.native.with_jax import MODELS

    names = (NNX, BY_HAND, AS_OPTAX)
    heads = ["Model", "unistep, ms", *(f"{name}, ms" for name in names), *(f"Speed-up over {n}" for n in names[:2])]
    yield f"| {' | '.join(heads)} | Largest difference in a weight |\n|---|{'--:|' * len(heads)}", True
    for title, (make, make_batch) in MODELS.items():
        sides = sides_for(make, make_batch(np.random.default_rng(0)))
        error = _largest_difference(sides)
        times = timing.in_turns(sides, options.rounds)
        ratios = [timing.Spread.of(np.divide(times[name], times["unistep"])) for name in names[:2]]
        cells = [f"{np.median(each) * 1e3:.2f}" for each in times.values()]
        cells += [r.as_speed_up() + " MISSED" * int(r.median < 1) for r in ratios]
        cells.append(f"{error:.1e}" + " MISSED" * int(error > TOLERANCE))
        yield f"| {title} | {' | '.join(cells)} |", all(r.median >= 1 for r in ratios) and error <= TOLERANCE
