"""A model on any backend that can be edited in mid-run. The same edits, in the same order, give the same model."""

import numpy as np

from unistep import TrainOneStep, WithLoss

WIDTH, FEWEST_ROWS = 3, 4


def batch(number):
    generator = np.random.default_rng(number)
    return generator.integers(FEWEST_ROWS, size=5), generator.normal(size=(5, WIDTH)).astype("float32")


def _forward(net, ids):
    values = net.table(ids)
    for name in net.order.split():
        values = getattr(net, name)(values)
    return values


def weight_of(layer):
    """The attribute that holds the table or the matrix."""
    return next(name for name in ("weight", "embeddings", "embedding_table", "embedding") if hasattr(layer, name))


class Editable:
    """An embedding, and then layers. Each edit takes a number, which picks what it applies to."""

    def __init__(self, framework, seed, sparse=False):
        self.framework, self.values, self.sparse = framework, np.random.default_rng(seed), sparse
        self.dtype, self.made, self.leaves = "float32", 0, {}
        self.net = framework.module(_forward, table=self._table(self._random(6, WIDTH)), order="")
        for add in (self.add_dense, self.add_norm, self.add_dense):
            add(self.made)

    def step(self, optimizer, **options):
        def loss(output, label):
            return self.framework.mse(self.framework.cast(output, "float32"), self.framework.cast(label, "float32"))

        return TrainOneStep(WithLoss(self.net, loss), optimizer, batch_weight=lambda *_: 1, **options)

    def edits(self):
        found = [self.wrap, self.rename, self.reorder, self.add_dense, self.add_norm, self.remove, self.replace]
        found += [self.tie, self.resize, self.freeze_or_thaw]
        if self.framework.name in ("torch", "paddle"):
            found += [self.cast, self.parametrize]
        found += [self.cast] * (self.framework.name == "jax")
        return found + [self.resize_in_place] * (self.framework.name in ("torch", "jax"))

    def wrap(self, number):
        name = self._pick(number)
        setattr(self.net, name, self.framework.sequential(getattr(self.net, name)))

    def rename(self, number):
        old, new = self._pick(number), self._new_name()
        layer = getattr(self.net, old)
        delattr(self.net, old)
        setattr(self.net, new, layer)
        self.leaves[new] = self.leaves.pop(old)
        self.net.order = " ".join(new if name == old else name for name in self.net.order.split())

    def reorder(self, number):
        first, second = self._pick(number), self._pick(number + 1)
        layers = getattr(self.net, first), getattr(self.net, second)
        setattr(self.net, first, layers[1])
        setattr(self.net, second, layers[0])
        self.leaves[first], self.leaves[second] = self.leaves[second], self.leaves[first]

    def add_dense(self, number):
        self._add(number, self._dense())

    def add_norm(self, number):
        self._add(number, self._in_type(self.framework.batch_norm(WIDTH)))

    def remove(self, number):
        if len(self.leaves) > 2:
            delattr(self.net, name := self._pick(number))
            del self.leaves[name]
            self.net.order = " ".join(each for each in self.net.order.split() if each != name)

    def replace(self, number):
        name = self._pick(number)
        self.leaves[name] = self._dense()
        setattr(self.net, name, self.leaves[name])

    def tie(self, number):
        if len(dense := self._dense_layers()) > 1:
            layer, other = dense[number % len(dense)], dense[(number + 1) % len(dense)]
            if self.framework.name == "tensorflow":  # A built layer takes no new variable otherwise.
                layer._tracker.unlock()
                del layer.bias
            layer.bias = other.bias

    def freeze_or_thaw(self, number):
        if dense := self._dense_layers():
            self.framework.set_trainable(dense[number % len(dense)].bias, number % 3 == 0)

    def resize(self, number):
        self.net.table = self._table(self._resized(number))

    def resize_in_place(self, number):
        weight, values = self.table(), self.framework.tensor(self._resized(number), self.dtype)
        if self.framework.name == "torch":
            weight.data = values
        else:
            weight.set_value(values)
            self.net.table.num_embeddings = len(values)

    def cast(self, number):
        kinds = ["float64", "float32"] + ["bfloat16"] * (self.framework.name == "torch" and not self.sparse)
        kinds = ["bfloat16", "float32"] if self.framework.name == "jax" else kinds
        self.dtype = kinds[number % len(kinds)]
        self._in_type(self.net)

    def parametrize(self, number):
        if dense := [each for each in self._dense_layers() if "weight" in vars(each)["_parameters"]]:
            utils = self.framework.library.nn.utils
            getattr(utils, "parametrizations", utils).weight_norm(dense[number % len(dense)])
            self._in_type(self.net)

    def table(self):
        return getattr(self.net.table, weight_of(self.net.table))

    def _random(self, *shape):
        return self.values.normal(size=shape).astype("float32") / 2

    def _resized(self, number):
        old, rows = self.framework.numpy(self.table()), FEWEST_ROWS + number % 5
        return np.concatenate([old, self._random(rows, WIDTH)])[:rows]

    def _table(self, values):
        table = self._in_type(self.framework.embedding(values, self.sparse))
        if self.dtype != "float32":
            self.framework.overwrite(getattr(table, weight_of(table)), values)
        return table

    def _dense(self):
        return self._in_type(self.framework.dense(self._random(WIDTH, WIDTH), self._random(WIDTH)))

    def _dense_layers(self):
        return [layer for layer in self.leaves.values() if "Norm" not in type(layer).__name__]

    def _in_type(self, layer):
        if self.framework.name in ("torch", "paddle"):
            layer.to(dtype=getattr(self.framework.library, self.dtype))
        elif self.framework.name == "jax":
            from flax import nnx

            for _, each in nnx.iter_graph(layer):
                if isinstance(each, nnx.Variable):
                    each.set_value(each[...].astype(self.dtype))
        return layer

    def _pick(self, number):
        return sorted(self.leaves)[number % len(self.leaves)]

    def _new_name(self):
        self.made += 1
        return f"layer{self.made}"

    def _add(self, number, layer):
        order, name = self.net.order.split(), self._new_name()
        order.insert(number % (len(order) + 1), name)
        setattr(self.net, name, layer)
        self.leaves[name], self.net.order = layer, " ".join(order)


class EditableArrays:
    """The same for NumPy, where a model is a dict of arrays."""

    def __init__(self, framework, seed, sparse=False):
        self.values, self.made, self.trainable_weights = np.random.default_rng(seed), 0, {}
        for number in range(3):
            self.add(number)
        self.net = self

    def __call__(self, ids, label):
        gaps = [weight - label[0, 0] * (1 + np.arange(WIDTH)) for weight in self._weights()]
        return sum(np.sum(gap**2) for gap in gaps), [
            2 * g.astype(w.dtype) for g, w in zip(gaps, self._weights(), strict=True)
        ]

    def step(self, optimizer, **options):
        return TrainOneStep(self, optimizer, batch_weight=lambda *_: 1, **options)

    def edits(self):
        return [self.add, self.remove, self.rename, self.reorder, self.replace, self.tie, self.resize, self.cast]

    def add(self, number):
        self.trainable_weights[self._new_name()] = self._random(FEWEST_ROWS)

    def remove(self, number):
        if len(self.trainable_weights) > 2:
            del self.trainable_weights[self._pick(number)]

    def rename(self, number):
        self.trainable_weights[self._new_name()] = self.trainable_weights.pop(self._pick(number))

    def reorder(self, number):
        weights, first, second = self.trainable_weights, self._pick(number), self._pick(number + 1)
        weights[first], weights[second] = weights[second], weights[first]

    def replace(self, number):
        self.trainable_weights[self._pick(number)] = self._random(FEWEST_ROWS)

    def tie(self, number):
        self.trainable_weights[self._pick(number)] = self.trainable_weights[self._pick(number + 1)]

    def resize(self, number):
        old = self.trainable_weights[name := self._pick(number)]
        self.trainable_weights[name] = np.concatenate([old, self._random(5)], dtype=old.dtype)[: 1 + number % 6].copy()

    def cast(self, number):
        old = self.trainable_weights[name := self._pick(number)]
        self.trainable_weights[name] = old.astype(["float16", "float32", "float64"][number % 3])

    def _weights(self):
        return list({id(weight): weight for weight in self.trainable_weights.values()}.values())

    def _random(self, rows):
        return self.values.normal(size=(rows, WIDTH)).astype("float32")

    def _pick(self, number):
        return sorted(self.trainable_weights)[number % len(self.trainable_weights)]

    _new_name = Editable._new_name


def editable(framework, seed, sparse=False):
    return (EditableArrays if framework.name == "numpy" else Editable)(framework, seed, sparse)
