"""Sparse gradients, and half-precision and complex weights."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from tests import reference
from unistep import TrainOneStep, WithGrad, WithLoss
from unistep.clipping import AdaptiveClip, ClipByGlobalNorm, ClipByValue
from unistep.optimizers import SGD, Adagrad, Adam, AdamW, Group
from unistep.optimizers._base import core_of

sparse_frameworks = pytest.mark.on("torch", "tensorflow", "paddle")


def lookup(framework, table):
    """An embedding with sparse gradients, and a loss whose gradient for the rows is the label."""
    embedding = framework.embedding(table, sparse=True)
    return WithLoss(embedding, lambda output, label: framework.sum(output * label))


def dense_form(shape, rows, values):
    grad = np.zeros(shape)
    np.add.at(grad, rows, values)
    return grad


def table_of(with_loss):
    return unistep.to_numpy(with_loss.trainable_weights[0])


@sparse_frameworks
@pytest.mark.parametrize("lazy", [False, True])
def test_duplicate_rows_are_added_before_the_norm_and_the_clip(autodiff, engine, lazy):
    with_loss, batch = lookup(autodiff, np.zeros((2, 1))), (np.array([0, 0]), np.array([[3.0], [4.0]]))
    (grad,) = WithGrad(with_loss)(*batch)
    assert unistep.backends._registry.load(autodiff.name).tensors.describe(grad).sparse
    assert_array_equal(unistep.to_numpy(grad), [[7], [0]])
    assert_array_equal(unistep.to_numpy(ClipByValue(-5, 5)(grad)), [[5], [0]])
    step = TrainOneStep(with_loss, Adam(lr=1, eps=5, grad_clip=ClipByValue(-5, 5), lazy=lazy, engine=engine))
    step(*batch)
    assert step.last.grad_norm == 7
    assert_allclose(table_of(with_loss), [[-0.5], [0]], rtol=1e-6)


batches = st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=5), min_size=2, max_size=4)


@sparse_frameworks
@settings(max_examples=8)
@given(batches=batches)
def test_a_sparse_gradient_gives_the_result_of_its_dense_form(autodiff, engine, batches):
    random = np.random.default_rng(0)
    expected, rule = [random.normal(size=(6, 3))], reference.AdamW(0.1, 0.1)
    with_loss = lookup(autodiff, expected[0])
    step = TrainOneStep(with_loss, AdamW(0.1, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1), engine=engine))
    for rows in batches:
        values = random.normal(size=(len(rows), 3))
        step(np.array(rows), values)
        expected = rule.step(expected, reference.clip_by_global_norm([dense_form((6, 3), rows, values)], 1))
    assert reference.relative_error([table_of(with_loss)], expected) < 1e-5


@sparse_frameworks
@pytest.mark.parametrize("kind", [Adam, Adagrad])
@settings(max_examples=8)
@given(batches=batches)
def test_lazy_touches_only_the_rows_used(autodiff, kind, batches):
    random = np.random.default_rng(0)
    table = random.normal(size=(7, 3)).astype("float32").astype("float64")
    mean, square, with_loss = np.zeros((7, 3)), np.zeros((7, 3)), lookup(autodiff, table)
    step = TrainOneStep(with_loss, kind(0.1, eps=1e-3, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1), lazy=True))
    for t, rows in enumerate(batches, start=1):
        values = random.normal(size=(len(rows), 3))
        step(np.array(rows), values)
        used = np.unique(rows)
        grad = reference.clip_by_global_norm([dense_form((7, 3), rows, values)], 1)[0][used] + 0.1 * table[used]
        if kind is Adam:
            mean[used], square[used] = 0.9 * mean[used] + 0.1 * grad, 0.999 * square[used] + 0.001 * grad**2
            table[used] -= 0.1 * mean[used] / (1 - 0.9**t) / (np.sqrt(square[used] / (1 - 0.999**t)) + 1e-3)
        else:
            square[used] += grad**2
            table[used] -= 0.1 * grad / (np.sqrt(square[used]) + 1e-3)
    assert reference.relative_error([table_of(with_loss)], [table]) < 1e-5
    assert_array_equal(table_of(with_loss)[6], table[6])
    (choice,) = step.optimizer.engines().values()
    assert choice.engine == "ops"


@sparse_frameworks
def test_lazy_rows_share_the_norm_and_the_guard_with_dense_weights(autodiff):
    def forward(self, rows, value):
        return autodiff.sum(self.table(rows) * 3) + autodiff.sum(self.w * value)

    model = autodiff.module(forward, table=autodiff.embedding(np.zeros((2, 1)), True), w=autodiff.weight([0]))
    step = TrainOneStep(model, Adam(lr=1, eps=1, grad_clip=ClipByGlobalNorm(2.5), lazy=True))
    with pytest.warns(unistep.NonFiniteWarning):
        step(np.array([1]), np.array([np.inf]))
    step(np.array([1]), np.array([4.0]))
    assert_allclose(autodiff.numpy(model.w), -2 / 3, rtol=1e-6)
    assert_allclose(unistep.to_numpy(unistep.trainable_weights(model.table)[0]), [[0], [-1.5 / 2.5]], rtol=1e-6)


@sparse_frameworks
def test_sparse_and_dense_gradients_are_both_validated(autodiff):
    (sparse,) = WithGrad(lookup(autodiff, np.zeros((2, 1))))(np.array([1]), np.array([[3.0]]))
    dense, weights = autodiff.tensor([[1], [0]]), [autodiff.weight(np.zeros((2, 1))) for _ in range(2)]
    optimizer = SGD(lr=1)
    for grads in ([sparse, dense], [sparse, dense], [dense, sparse], [None, sparse], [sparse, dense]):
        optimizer.apply_gradients(zip(grads, weights, strict=True))
    with pytest.raises(unistep.InvalidValueError, match="shape"):
        optimizer.apply_gradients(zip([sparse, autodiff.tensor([1])], weights, strict=True))
    assert [autodiff.numpy(weight).ravel().tolist() for weight in weights] == [[-1, -9], [-3, -6]]


@sparse_frameworks
def test_a_lazy_update_handles_nothing_the_size_of_the_table(autodiff, monkeypatch):
    with_loss, batch = lookup(autodiff, np.zeros((200_000, 4))), (np.array([5, 199_999, 5]), np.ones((3, 4)))
    step = TrainOneStep(with_loss, Adam(lazy=True, grad_clip=ClipByGlobalNorm(1)))
    step(*batch)
    tensors, sizes = type(core_of(step.optimizer).backend.tensors), []

    def spying(original):
        def spy(self, tensor, *arguments):
            sizes.append(int(np.prod(tuple(tensor.shape))))
            return original(self, tensor, *arguments)

        return spy

    for name in ("detach", "copy", "cast", "assign", "to_numpy"):
        monkeypatch.setattr(tensors, name, spying(getattr(tensors, name)))
    monkeypatch.setattr(type(tensors.sparse), "to_dense", spying(type(tensors.sparse).to_dense))
    tracemalloc.start()
    step(*batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(sizes) == 8
    assert peak < 200_000


def test_lazy_is_never_silently_idle(framework):
    pair = framework.tensor([1]), framework.weight([0])
    if framework.name in ("numpy", "mindspore"):
        with pytest.raises(unistep.UnsupportedError, match="needs sparse gradients"):
            Adam(lazy=True).apply_gradients([pair])
    else:
        with pytest.warns(unistep.UnistepWarning, match="no gradient is sparse"):
            Adam(groups=[Group([pair[1]], lazy=True)]).apply_gradients([pair])


@sparse_frameworks
@pytest.mark.parametrize("transform", [AdaptiveClip(0.1), unistep.transforms.GradientLARS()])
def test_lazy_refuses_what_needs_the_whole_table(autodiff, transform):
    step = TrainOneStep(lookup(autodiff, np.ones((2, 1))), Adam(lazy=True, transforms=[transform]))
    with pytest.raises(unistep.UnsupportedError, match="by rows"):
        step(np.array([0]), np.ones((1, 1)))


@pytest.mark.on("torch", "tensorflow")
@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_gradients_by_element_and_with_no_rows(framework, lazy):
    library, weight, optimizer = framework.library, framework.weight(np.zeros((3, 2))), Adam(1, eps=2, lazy=lazy)
    if framework.name == "torch":
        grads = [framework.tensor(values).to_sparse() for values in (np.zeros((3, 2)), [[0, 0], [0, 2], [0, 0]])]
    else:
        nothing = library.IndexedSlices(library.zeros((0, 2)), library.zeros(0, "int32"), library.constant([3, 2]))
        grads = [nothing, library.SparseTensor([[1, 1]], [2.0], (3, 2))]
    assert [optimizer.apply_gradients([(grad, weight)]).grad_norm for grad in grads] == [0, 2]
    move = 0.2 / 0.19 / (np.sqrt(0.004 / 0.001999) + 2)
    assert_allclose(framework.numpy(weight), [[0, 0], [0, -move], [0, 0]], rtol=1e-6)


@pytest.mark.on("torch", "tensorflow")
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("row", [-1, 3])
def test_a_row_outside_the_table_is_refused(framework, lazy, row):
    library, weight = framework.library, framework.weight(np.zeros((3, 1)))
    if framework.name == "torch":
        grad = library.sparse_coo_tensor([[0, row]], [[1.0], [1.0]], (3, 1), check_invariants=False)
    else:
        grad = library.IndexedSlices(library.ones((2, 1)), library.constant([0, row]), library.constant([3, 1]))
    with pytest.raises(unistep.InvalidValueError, match="outside"):
        Adam(lazy=lazy).apply_gradients([(grad, weight)])
    assert_array_equal(framework.numpy(weight), 0)


def test_half_weights_are_the_rounding_of_a_float32_run(framework, engine):
    for dtype in framework.half_types:
        random = np.random.default_rng(0)
        start = framework.numpy(framework.tensor(random.normal(size=50), dtype))
        half, full = framework.weight(start, dtype), framework.weight(start)
        optimizers = [AdamW(0.01, engine=engine) for _ in range(2)]
        for _ in range(10):
            grad = framework.tensor(random.normal(size=50), dtype)
            optimizers[0].apply_gradients([(grad, half)])
            optimizers[1].apply_gradients([(framework.cast(grad, "float32"), full)])
        master = optimizers[0].state_dict()["weights"]["weight_0"]["state"]["master.weight"]
        assert_allclose(master, framework.numpy(full), rtol=1e-6)
        assert_array_equal(framework.numpy(half), framework.numpy(framework.tensor(master, dtype)))
        assert optimizers[0].engines() == optimizers[1].engines()


def test_a_master_gives_way_where_the_user_overwrites_the_weight(framework, engine):
    for dtype in framework.half_types:
        weight, optimizer = framework.weight([1, 1], dtype), SGD(lr=2**-14, engine=engine)
        optimizer.apply_gradients([(framework.tensor([1, 1], dtype), weight)])
        framework.overwrite(weight, [1, 4])
        optimizer.apply_gradients([(framework.tensor([1, 1], dtype), weight)])
        master = optimizer.state_dict()["weights"]["weight_0"]["state"]["master.weight"]
        assert_array_equal(master, [1 - 2**-13, 4 - 2**-14])


@pytest.mark.on("torch")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_kernel_rounds_every_kind_of_value_as_torch_does(framework, dtype):
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
    ties = bits & 0xFFFF0000 | 0x8000
    values = framework.library.from_numpy(
        np.concatenate([bits, ties, np.float32([np.inf, 65520]).view("u4")]).view("f4")
    )
    weight = framework.weight(np.zeros(len(values)), dtype)
    SGD(lr=1, on_nonfinite="ignore", engine="fused").apply_gradients([(-values, weight)])
    assert_array_equal(framework.numpy(weight), framework.numpy(framework.cast(values, dtype)))


def test_a_complex_weight_is_a_pair_of_reals(framework, engine):
    random = np.random.default_rng(0)
    expected, rule = [random.normal(size=(3, 2, 2))], reference.AdamW(0.1, 0.1)
    weight = framework.weight(expected[0] @ [1, 1j], "complex128")
    optimizer = AdamW(0.1, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1), engine=engine)
    for _ in range(5):
        grad = random.normal(size=(3, 2, 2))
        optimizer.apply_gradients([(framework.tensor(grad @ [1, 1j], "complex128"), weight)])
        expected = rule.step(expected, reference.clip_by_global_norm([grad], 1))
    assert_allclose(framework.numpy(weight), expected[0] @ [1, 1j], rtol=1e-12)


def test_a_step_moves_a_complex_weight_downhill(autodiff):
    """The gradient of |w − target|² by the real and imaginary parts is 2(w − target)."""
    parts = autodiff.library.math if autodiff.name == "tensorflow" else autodiff.library
    weight = autodiff.weight([0], "complex64")

    def loss(target):
        return autodiff.sum(parts.real(weight - target) ** 2 + parts.imag(weight - target) ** 2)

    TrainOneStep(loss, SGD(lr=0.25), [weight])(np.array([2 + 4j]))
    assert_allclose(autodiff.numpy(weight), 1 + 2j, rtol=1e-6)


def test_a_complex_weight_keeps_its_number_of_axes(framework):
    grads = [framework.tensor(values, "complex64") for values in ([1 + 3j, 4], [[1 + 3j, 4]])]
    vector, matrix = map(framework.numpy, unistep.transforms.Centralize()(grads))
    assert_array_equal([vector, matrix[0]], [[1 + 3j, 4], [-1 + 1j, 2 - 2j]])
