"""A term's batches give the loss of all their items as one batch."""

import numpy as np
import pytest

from unistep import to_numpy
from unistep.inverse import LossTerm, minimize

pytestmark = pytest.mark.on("torch", "tensorflow", "paddle", "mindspore", "jax")
DATA = np.array([[1, 9, 9, 9], [2, 3, 4, 9]], "float32")


def solution(autodiff, fn, batches, **options):
    return to_numpy(minimize(LossTerm(fn, batches=batches, **options), autodiff.tensor([0.0])).x).item()


def test_a_masked_mean(autodiff):
    def fn(x, batch):
        data, mask = batch
        return autodiff.sum((x - data) ** 2 * mask) / autodiff.sum(mask)

    batches = [(row, (row < 9).astype("float32")) for row in (*DATA, DATA[0] + 9)]  # Nothing counts in the last.
    assert solution(autodiff, fn, batches) == pytest.approx((1 + 2 + 3 + 4) / 4, rel=1e-5)
    assert solution(autodiff, fn, batches[:2], batch_weight=len) == pytest.approx((1 + 3) / 2, rel=1e-5)


def test_a_batch_along_the_second_axis(autodiff):
    batches = [DATA[:, :1], DATA[:, 1:]]
    assert solution(autodiff, lambda x, batch: autodiff.mean((x - batch) ** 2), batches) == pytest.approx(DATA.mean())


def test_a_prior_beside_a_mean_over_rows(autodiff):
    def fn(x, batch):
        return autodiff.mean((x - batch) ** 2) + autodiff.mean(x**2)

    assert solution(autodiff, fn, [DATA[0, :1], DATA[0, 1:]]) == pytest.approx(DATA[0].mean() / 2)


def test_means_over_different_things_are_refused(autodiff):
    def fn(x, batch):
        return sum(autodiff.mean((x - part) ** 2) for part in batch)

    with pytest.raises(ValueError, match=r"The term 'fn'.*batch_weight"):
        solution(autodiff, fn, [(DATA[:, :1], DATA[0]), (DATA[:, 1:], DATA[1])])


@pytest.mark.on("torch")
def test_ignored_labels_that_change_between_rounds(framework):
    torch, labels = framework.library, [np.array([0, 0, 0, 0]), np.array([1, 1, 1, 1])]

    def fn(logits, label):
        return torch.nn.functional.cross_entropy(logits.expand(4, 2), label)

    term = LossTerm(fn, batches=labels, refresh=lambda x: labels[0].put([1, 2, 3], -100))
    assert minimize(term, torch.zeros(2), rounds=2).x.softmax(0).tolist() == pytest.approx([0.2, 0.8], rel=1e-5)
