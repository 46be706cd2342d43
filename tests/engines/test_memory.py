"""Whatever the layout of weights and gradients, an update is right and touches nothing else."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests import reference
from unistep import InvalidValueError, UnsupportedError
from unistep._engines.kernels.cpu import CHUNK
from unistep.clipping import ClipByGlobalNorm, ClipByNorm, ClipByValue
from unistep.optimizers import SGD, AdamW, Momentum

shapes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 17]), max_size=3).map(tuple)
seeds = st.integers(0, 2**16)


@st.composite
def views(draw, shape, *, reverse):
    """How to cut a tensor of `shape` out of a larger one: (that one's shape, slices, transposition)."""
    axes = draw(st.permutations(range(len(shape))))
    gaps = draw(st.booleans())
    outer, slices = [3], [1]
    for axis in np.argsort(axes):
        step, start = (draw(st.integers(1, 2)), draw(st.integers(0, 1))) if gaps else (1, 0)
        outer.append(start + shape[axis] * step)
        slices.append(slice(start, None, step))
    flips = [axis for axis in range(len(shape)) if reverse and gaps and draw(st.booleans())]
    return tuple(outer), (*slices, ...), tuple(axes), tuple(flips)


def cut(framework, outer, view):
    _, slices, axes, flips = view
    inner = outer[slices] if all(outer.shape) or framework is None else outer[1]
    if axes:
        inner = inner.transpose(axes) if isinstance(inner, np.ndarray) else framework.transpose(inner, axes)
    return np.flip(inner, flips) if flips else inner


@pytest.mark.on("numpy", "torch", "paddle")  # The others keep every variable contiguous.
@settings(max_examples=60)
@given(data=st.data(), seed=seeds, dtype=st.sampled_from(["float32", "float64"]))
def test_views_of_larger_tensors(framework, data, seed, dtype):
    """Both engines follow the reference through changing gradient layouts, and the surroundings stay as they were."""
    random, reverse = np.random.default_rng(seed), framework.name == "numpy"
    sizes = data.draw(st.lists(shapes, min_size=1, max_size=3))
    if framework.name == "paddle":  # Its views of 0-d and empty tensors are copies.
        sizes = [tuple(max(size, 1) for size in shape) or (1,) for shape in sizes]
    layouts = [data.draw(views(shape, reverse=reverse)) for shape in sizes]
    outers = [random.normal(size=layout[0]).astype(dtype) for layout in layouts]
    runs = {engine: [framework.tensor(outer, dtype) for outer in outers] for engine in ("auto", "ops")}
    weights = {e: [cut(framework, *each) for each in zip(run, layouts, strict=True)] for e, run in runs.items()}
    optimizers = {e: AdamW(0.1, weight_decay=0.1, grad_clip=ClipByGlobalNorm(1), engine=e) for e in runs}
    expected = [cut(None, *each).astype("float64") for each in zip(outers, layouts, strict=True)]
    if [tuple(weight.shape) for weight in weights["auto"]] != sizes:
        weights = {e: [framework.tensor(each, dtype) for each in expected] for e in runs}
    rule = reference.AdamW(0.1, 0.1)
    for _ in range(3):
        grad_layouts = [data.draw(views(shape, reverse=reverse)) for shape in sizes]
        sources = [random.normal(size=layout[0]).astype(dtype) for layout in grad_layouts]
        plain = [cut(None, *each) for each in zip(sources, grad_layouts, strict=True)]
        held = [framework.tensor(source, dtype) for source in sources]
        grads = [
            cut(framework, outer, layout) if array.size else framework.tensor(array, dtype)
            for outer, layout, array in zip(held, grad_layouts, plain, strict=True)
        ]
        for engine, optimizer in optimizers.items():
            optimizer.apply_gradients(zip(grads, weights[engine], strict=True))
        for outer, source in zip(held, sources, strict=True):
            assert_array_equal(framework.numpy(outer), source)
        scale = 1 / max(1, reference.global_norm(plain))
        expected = rule.step(expected, [scale * grad.astype("float64") for grad in plain])
    for index, (outer, layout) in enumerate(zip(outers, layouts, strict=True)):
        fused, ops = (framework.numpy(weights[engine][index]) for engine in runs)
        assert_allclose(fused, ops, rtol=1e-6, atol=1e-6)
        assert_allclose(fused, expected[index], rtol=1e-5, atol=1e-5)
        outside = np.ones(outer.shape, bool)
        cut(None, outside, layout)[...] = False
        for run in runs.values():
            assert_array_equal(framework.numpy(run[index])[outside], outer[outside])


@settings(max_examples=12)
@given(
    sizes=st.lists(shapes | st.sampled_from([(CHUNK - 1,), (CHUNK,), (2 * CHUNK + 7,)]), min_size=1, max_size=3),
    clip=st.sampled_from([None, ClipByValue(-0.5, 1), ClipByNorm(1), ClipByGlobalNorm(1)]),
    dtype=st.sampled_from(["float32", "float64"]),
    seed=seeds,
)
@pytest.mark.long("tensorflow")
def test_the_engines_agree_while_buffers_are_reallocated(framework, sizes, clip, dtype, seed):
    """The yardstick is NumPy's ops engine, so that TensorFlow, with one engine, is compared too."""
    random = np.random.default_rng(seed)
    arrays = [np.array(random.normal(size=shape), dtype) for shape in sizes]
    runs = {engine: [framework.weight(array, dtype) for array in arrays] for engine in ("auto", "ops")}
    if not framework.fuses:
        del runs["ops"]
    optimizers = {engine: AdamW(0.1, amsgrad=True, grad_clip=clip, engine=engine) for engine in runs}
    yardstick = AdamW(0.1, amsgrad=True, grad_clip=clip, engine="ops")
    for number in range(4):
        grads = [np.array(random.normal(size=shape), dtype) for shape in sizes]
        yardstick.apply_gradients(zip(grads, arrays, strict=True))
        for engine, weights in runs.items():
            given = [framework.tensor(grad, dtype) for grad in grads]
            optimizers[engine].apply_gradients(zip(given, weights, strict=True))
            if number == 1:
                reallocate(framework, weights[0], dtype)
    for weights in runs.values():
        for weight, array, other in zip(weights, arrays, runs["auto"], strict=True):
            assert_allclose(framework.numpy(weight), array, rtol=1e-6, atol=1e-6)
            assert_allclose(framework.numpy(weight), framework.numpy(other), rtol=1e-6, atol=1e-6)


def reallocate(framework, weight, dtype):
    """Give a weight the same values in a new buffer."""
    fresh = framework.tensor(framework.numpy(weight), dtype)
    if framework.name in ("torch", "paddle"):
        weight.data = fresh
    elif framework.name != "numpy":
        framework.overwrite(weight, framework.numpy(weight))


def between_guard_pages(size, dtype, at_end):
    """An array that touches a page which any access faults on."""
    page, length = mmap.PAGESIZE, size * np.dtype(dtype).itemsize
    inner = -(-length // page) * page or page
    block = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    start = page + inner - length if at_end else page
    return block[start : start + length].view(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("at_end", [False, True])
def test_the_kernel_neither_reads_nor_writes_past_a_tensor(dtype, at_end):
    sizes = [*range(34), CHUNK - 1, CHUNK, CHUNK + 1]
    weights, grads = ([between_guard_pages(size, dtype, at_end) for size in sizes] for _ in range(2))
    for grad in grads:
        grad[:] = 1
    report = Momentum(lr=1, engine="fused").apply_gradients(zip(grads, weights, strict=True))
    assert_allclose(report.grad_norm, np.sqrt(sum(sizes)), rtol=1e-12)
    assert_array_equal(np.concatenate(weights), -1)


def test_misaligned_foreign_order_and_structured_arrays(engine):
    record = np.zeros(5, [("pad", "u1"), ("value", "f4")])
    weights = [np.zeros(21, np.uint8)[1:].view("f4"), np.zeros(5, ">f4"), record["value"], np.zeros((1, 5), "f4")]
    for grad in (np.arange(5, dtype=">f4"), np.arange(5, dtype="f4")):
        SGD(lr=1, engine=engine).apply_gradients([(grad.reshape(weight.shape), weight) for weight in weights])
    for weight in weights:
        assert_array_equal(weight.ravel(), -2 * np.arange(5))
    assert not record["pad"].any()


@pytest.mark.on("numpy", "torch", "paddle")
@settings(max_examples=40)
@given(starts=st.lists(st.integers(0, 40), min_size=4, max_size=4), size=st.integers(1, 24))
def test_weights_and_gradients_that_overlap_in_one_buffer(framework, starts, size):
    """Every gradient is read as it was before the update, and overlapping weights each add their own move."""
    values = np.arange(64, dtype="float32")
    expected = values.copy()
    for weight, grad in zip(starts[:2], starts[2:], strict=True):
        expected[weight : weight + size] -= 0.5 * values[grad : grad + size]
    for engine in ("auto", "ops"):
        buffer = framework.tensor(values)
        pieces = [buffer[start : start + size] for start in starts]
        optimizer = SGD(lr=0.5, engine=engine)
        optimizer.apply_gradients(zip(pieces[2:], pieces[:2], strict=True))
        assert_array_equal(framework.numpy(buffer), expected)
        if engine == "auto":
            overlap = abs(starts[0] - starts[1]) < size
            assert ("shares memory" in optimizer.engines()["weight_0"].reason) == overlap


def test_a_weight_can_be_a_gradient_from_the_second_update_on(framework, engine):
    a, b, optimizer = framework.weight([1, 2]), framework.weight([10, 20]), SGD(lr=1, engine=engine)
    optimizer.apply_gradients([(framework.weight([0, 0]), a), (framework.weight([0, 0]), b)])
    optimizer.apply_gradients([(b, a), (a, b)])
    assert_array_equal([framework.numpy(a), framework.numpy(b)], [[-9, -18], [9, 18]])


def test_one_broadcast_gradient_for_two_weights(framework, engine):
    library = getattr(framework, "library", np)
    grad = library.broadcast_to(framework.tensor([1, 2, 3]), (20, 3))
    weights = [framework.weight(np.zeros((20, 3))) for _ in range(2)]
    SGD(lr=1, grad_clip=ClipByValue(-2, 2), engine=engine).apply_gradients([(grad, weight) for weight in weights])
    for weight in weights:
        assert_array_equal(framework.numpy(weight), [[-1, -2, -2]] * 20)
    assert_array_equal(framework.numpy(grad), [[1, 2, 3]] * 20)


def test_a_transposed_gradient(framework, engine):
    weight, optimizer = framework.weight(np.zeros((2, 2))), SGD(lr=1, engine=engine)
    grad = framework.tensor([[1, 2], [3, 4]])
    for each in (grad, framework.transpose(grad, (1, 0))):
        optimizer.apply_gradients([(each, weight)])
    assert_array_equal(framework.numpy(weight), [[-2, -5], [-5, -8]])


@pytest.mark.parametrize("warm", [False, True])
def test_a_read_only_weight_is_refused_and_a_read_only_gradient_is_fine(engine, warm):
    first, second, grad, optimizer = np.zeros(3), np.zeros(3), np.ones(3), SGD(lr=1, engine=engine)
    grad.flags.writeable = False
    if warm:
        optimizer.apply_gradients([(grad, first), (grad, second)])
    second.flags.writeable = False
    with pytest.raises(InvalidValueError, match="'weight_1' is read-only"):
        optimizer.apply_gradients([(grad, first), (grad, second)])
    assert_array_equal([first, second], -warm)


def test_a_weight_that_overlaps_itself_is_refused(engine):
    weight = np.lib.stride_tricks.as_strided(np.zeros(4), (3, 2), (8, 8))
    with pytest.raises(InvalidValueError, match="elements that share memory"):
        SGD(engine=engine).apply_gradients([(np.ones((3, 2)), weight)])


def test_a_weight_that_shrinks_in_place_needs_a_gradient_of_its_new_size(engine):
    weight, optimizer = np.zeros(1000), Momentum(engine=engine)
    optimizer.apply_gradients([(np.ones(1000), weight)])
    weight.resize(10, refcheck=False)
    with pytest.raises(InvalidValueError, match="has shape"):
        optimizer.apply_gradients([(np.ones(1000), weight)])
    optimizer.apply_gradients([(np.ones(10), weight)])
    np.testing.assert_allclose(weight, np.full(10, -optimizer.lr * (2 + optimizer.momentum)))


def test_engine_fused_refuses_a_weight_with_gaps():
    with pytest.raises(UnsupportedError, match="not one block of memory"):
        SGD(engine="fused").apply_gradients([(np.ones(3), np.zeros(6)[::2])])


def test_the_global_norm_spans_engines_and_types():
    weights = [np.zeros(1, "float32"), np.zeros(4)[::2], np.zeros(1, "float16")]
    optimizer = SGD(lr=1, grad_clip=ClipByGlobalNorm(3))
    grads = [np.float32([2]), np.array([4.0, 0]), np.float16([4])]
    assert optimizer.apply_gradients(zip(grads, weights, strict=True)).grad_norm == 6
    assert [choice.engine for choice in optimizer.engines().values()] == ["fused", "ops", "fused"]
    assert_array_equal(np.concatenate(weights), [-1, -2, 0, -2])
