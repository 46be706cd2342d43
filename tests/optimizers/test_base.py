import copy
import inspect
import pickle
import threading
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unistep
from unistep import InvalidTypeError, InvalidValueError, NonFiniteError, NonFiniteWarning
from unistep._engines.kernels import cpu
from unistep.clipping import ClipByGlobalNorm, ClipByValue
from unistep.optimizers import SGD, Adam, AdamW, Momentum
from unistep.optimizers._base import core_of


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Adam(lr=-1), ValueError, "lr must be at least 0"),
        (lambda: Adam(lr=np.nan), ValueError, "lr must be finite"),
        (lambda: Adam(lr="0.1"), TypeError, "lr must be a number"),
        (lambda: Adam([np.ones(1)]), TypeError, "lr must be a number"),
        (lambda: Adam(beta_1=1), ValueError, "beta_1 must be at least 0 and below 1, not 1"),
        (lambda: Adam(eps=True), TypeError, "eps must be a number"),
        (lambda: AdamW(weight_decay=-0.1), ValueError, "weight_decay must be at least 0"),
        (lambda: Adam(amsgrad="no"), TypeError, "amsgrad must be True or False"),
        (lambda: Momentum(momentum=1.5), ValueError, "momentum must be"),
        (lambda: SGD(nesterov=True), ValueError, "need a momentum"),
        (lambda: Adam(learning_rate=0.1), TypeError, "Did you mean lr?"),
        (lambda: Adam(betas=(0.9, 0.99)), TypeError, "Did you mean beta_1 and beta_2?"),
        (lambda: Adam(grad_clip=1.0), TypeError, "such as ClipByGlobalNorm"),
        (lambda: Adam(on_nonfinite="zero"), ValueError, "'skip', 'raise', 'ignore'"),
        (lambda: Adam(engine="cuda"), ValueError, "'auto', 'fused', 'ops'"),
        (lambda: Adam(max_skips=0), ValueError, "max_skips must be at least 1"),
        (lambda: Adam(groups=[{"params": []}]), TypeError, "list of Group objects"),
        (lambda: SGD(1, 0, 0, False, 0, False, False, None), TypeError, "too many positional"),
        (lambda: ClipByValue(1, -1), ValueError, "must be below clip_max"),
        (lambda: ClipByGlobalNorm(), TypeError, "clip_norm"),
        (lambda: setattr(Adam(), "learning_rate", 0.1), AttributeError, "Did you mean lr?"),
        (lambda: setattr(Adam(), "step_count", 3), AttributeError, "read-only"),
        (lambda: copy.copy(Adam()), TypeError, "deepcopy"),
    ],
)
def test_bad_hyperparameters(make, error, message):
    with pytest.raises(error, match=message) as raised:
        make()
    assert isinstance(raised.value, unistep.UnistepError)


def test_a_refused_change_leaves_the_old_value():
    optimizer = Momentum(nesterov=True)
    for name, value in (("momentum", 0), ("momentum", -1), ("lr", None)):
        with pytest.raises(unistep.UnistepError):
            setattr(optimizer, name, value)
    assert (optimizer.momentum, optimizer.lr) == (0.9, 1e-3)


def test_signature_and_repr():
    assert list(inspect.signature(Momentum).parameters)[:4] == ["lr", "momentum", "nesterov", "weight_decay"]
    assert inspect.signature(Adam).parameters["grad_clip"].kind is inspect.Parameter.KEYWORD_ONLY
    optimizer = AdamW(0.1, amsgrad=True, grad_clip=ClipByGlobalNorm(2), on_nonfinite="raise")
    assert repr(eval(repr(optimizer))) == repr(optimizer)
    assert "on_nonfinite='raise'" in repr(optimizer)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda f: f.tensor([1, 1, 1]), InvalidValueError, r"'b' has shape \(3,\), but the weight has \(2,\)"),
        (lambda f: f.tensor([[1, 1]]), InvalidValueError, r"has shape \(1, 2\)"),
        (lambda f: f.tensor(1), InvalidValueError, r"has shape \(\)"),
        (lambda f: f.tensor([1, 1], "float64"), InvalidTypeError, "type float64, but the weight has float32"),
        (lambda f: f.tensor([1, 1], "float16"), InvalidTypeError, "type float16"),
        (lambda f: f.tensor([1, 1], "int32"), InvalidTypeError, "type int32"),
        (lambda f: [1.0, 1.0], InvalidTypeError, "tensor, not list"),
    ],
)
def test_a_bad_gradient_is_refused_before_any_write(framework, engine, warm, bad, error, message):
    a, b, good = framework.weight([0, 0]), framework.weight([0, 0]), framework.tensor([1, 1])
    optimizer = Momentum(lr=1, momentum=1, engine=engine).bind({"a": a, "b": b})
    if warm:
        optimizer.apply_gradients([(good, a), (good, b)])
    with pytest.raises(error, match=message):
        optimizer.apply_gradients([(good, a), (bad(framework), b)])
    optimizer.apply_gradients([(good, a), (good, b)])
    assert_array_equal([framework.numpy(a), framework.numpy(b)], -3 if warm else -1)


def test_bad_pairs(framework):
    weight, grad, optimizer = framework.weight([0]), framework.tensor([1]), SGD()
    for pairs, message in (
        (zip([grad], [weight, weight], strict=False), "1 gradients for 2 weights"),
        ([grad], "item 0"),
        (None, "takes .gradient, weight. pairs"),
        ([(grad, 1.0)], "must be a tensor"),
        ([(grad, weight), (framework.tensor([2]), weight)], "twice with different gradients"),
        ([(framework.tensor([1], "int32"), framework.tensor([1], "int32"))], "has type int32"),
    ):
        with pytest.raises(unistep.UnistepError, match=message):
            optimizer.apply_gradients(pairs)
    assert (framework.numpy(weight), optimizer.engines()) == (0, {})


def test_the_guard_warns_once_names_the_weight_and_raises_after_a_run_of_skips(framework, engine):
    a, b = framework.weight([0]), framework.weight([0])
    optimizer = Momentum(lr=1, momentum=1, max_skips=3, engine=engine).bind({"a": a, "b": b})

    def update(value):
        return optimizer.apply_gradients([(framework.tensor([1]), a), (framework.tensor([value]), b)])

    update(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NonFiniteWarning)
        assert [update(value).skipped for value in (np.nan, np.inf, 1, np.nan, -np.inf)] == [1, 1, 0, 1, 1]
    (warning,) = (each for each in caught if each.category is NonFiniteWarning)
    assert "'b' holds a NaN" in str(warning.message)
    assert warning.filename == __file__
    with pytest.raises(NonFiniteError, match=r"3 updates in a row.*'b'"):
        update(np.nan)
    assert (framework.numpy(a), framework.numpy(b), optimizer.step_count, optimizer.skip_count) == (-3, -3, 2, 5)


def test_the_other_policies(framework, engine):
    weight, grad = framework.weight([0, 0]), framework.tensor([np.nan, 1])
    with pytest.raises(NonFiniteError, match="Nothing was updated"):
        SGD(lr=1, on_nonfinite="raise", engine=engine).apply_gradients([(grad, weight)])
    assert SGD(lr=1, on_nonfinite="ignore", engine=engine).apply_gradients([(grad, weight)]) == (None, 1, True, False)
    assert_array_equal(framework.numpy(weight), [np.nan, -1])


def test_each_weight_has_its_own_count(framework, engine):
    """Adam's first step is exactly lr, whenever it comes; its second, on a zero gradient, is 0.670058·lr."""
    early, late, optimizer = framework.weight([0]), framework.weight([0]), Adam(lr=1, engine=engine)
    for grads in ((1, None), (1, None), (None, 5), (None, None), (1, 0)):
        pairs = zip([g if g is None else framework.tensor([g]) for g in grads], (early, late), strict=True)
        optimizer.apply_gradients(pairs)
    assert_allclose([framework.numpy(early), framework.numpy(late)], [[-3], [-1.670058]], rtol=1e-6)
    assert optimizer.step_count == 4


def test_every_setting_can_change_during_a_run(framework, engine):
    weight, optimizer, moves = framework.weight([0], "float64"), SGD(lr=1, engine=engine), []
    clip = ClipByGlobalNorm(2)
    for owner, name, value in (
        (optimizer, "lr", 1),
        (optimizer, "lr", lambda count: 0.5 * count),
        (optimizer, "lr", 1),
        (optimizer, "grad_clip", clip),
        (clip, "clip_norm", 1),
        (optimizer, "momentum", 0.5),
        (optimizer, "momentum", 0.25),
        (optimizer, "engine", "ops" if engine == "auto" else "auto"),
        (optimizer, "nesterov", True),
    ):
        setattr(owner, name, value)
        before = framework.numpy(weight)
        optimizer.apply_gradients([(framework.tensor([4], "float64"), weight)])
        moves.append((before - framework.numpy(weight))[0])
    assert moves == [4, 2, 4, 2, 1, 1, 1.25, 1.3125, 1 + 0.25 * 1.328125]


def test_new_numbers_trace_and_compile_nothing(framework, engine):
    traces = []

    class Counted(AdamW):
        def update(self, weight, grad, state):
            traces.append(1)
            return super().update(weight, grad, state)

    weight, optimizer = framework.weight([1]), Counted(grad_clip=ClipByGlobalNorm(1), engine=engine)
    optimizer.apply_gradients([(framework.tensor([1]), weight)])
    compiled, plan = cpu._compile.cache_info().misses, core_of(optimizer).plan
    for number in (0.1, 0.2, 0.3):
        optimizer.lr = optimizer.beta_1 = optimizer.weight_decay = optimizer.grad_clip.clip_norm = number
        optimizer.apply_gradients([(framework.tensor([1]), weight)])
    assert (len(traces), cpu._compile.cache_info().misses) == (1, compiled)
    assert core_of(optimizer).plan is plan


@pytest.mark.parametrize("value", [-0.1, np.nan, None])
def test_a_schedule_that_gives_a_bad_rate_changes_nothing(value):
    weight = np.zeros(1)
    with pytest.raises(unistep.UnistepError, match="for update 0"):
        SGD(lr=lambda count: value).apply_gradients([(np.ones(1), weight)])
    assert weight == 0


def test_current_lr_is_the_rate_of_the_next_update():
    optimizer = SGD(lr=lambda count: np.float32(count + 1))
    optimizer.apply_gradients([(np.ones(1), np.ones(1))])
    assert (optimizer.current_lr, optimizer.step_count) == (2, 1)


@pytest.mark.on("numpy", "torch")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_copy_has_state_of_its_own(framework, engine, duplicate):
    weight, grad = framework.weight(np.zeros((2, 2))), framework.tensor([[1, 2], [3, 4]])
    optimizer = Momentum(lr=1, momentum=1, engine=engine)
    optimizer.apply_gradients([(grad, weight)])
    twin_weight, twin = duplicate((weight, optimizer))
    twin.apply_gradients([(grad, twin_weight)])
    optimizer.apply_gradients([(grad * 0, weight)])
    assert_array_equal(framework.numpy(twin_weight), [[-3, -6], [-9, -12]])
    assert_array_equal(framework.numpy(weight), [[-2, -4], [-6, -8]])


def test_threads_that_share_an_optimizer_lose_no_update():
    weight, optimizer = np.zeros(100_000, "float32"), SGD(lr=1)

    def work():
        for _ in range(50):
            optimizer.apply_gradients([(np.ones_like(weight), weight)])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_array_equal(weight, -200)


def test_engines_says_which_and_why(framework):
    weights = {"w": framework.weight([1])}
    (choice,) = Adam().bind(weights).engines().values()
    assert choice.engine == ("fused" if framework.fuses else "ops")
    assert ("CPU memory" if framework.fuses else "XLA") in choice.reason
    assert "asked for" in Adam(engine="ops").bind(weights).engines()["w"].reason
    if not framework.fuses:
        with pytest.raises(unistep.UnsupportedError, match="cannot update 'w'"):
            Adam(engine="fused").bind(weights).apply_gradients([(framework.tensor([1]), weights["w"])])
