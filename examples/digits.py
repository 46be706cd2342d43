"""scikit-learn's 8×8 digits in batches of NumPy arrays, which every backend takes."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


class Shuffled:
    """A loader needs only `__iter__`. This one draws from NumPy's global generator, which checkpoints hold."""

    def __init__(self, images, labels, batch_size):
        self.images, self.labels, self.starts = images, labels, range(0, len(images), batch_size)

    def __len__(self):
        return len(self.starts)

    def __iter__(self):
        for rows in np.split(np.random.permutation(len(self.images)), self.starts[1:]):
            yield self.images[rows], self.labels[rows]


def load(batch_size=128, seed=0):
    """The training batches and the validation batches."""
    np.random.seed(seed)
    images, labels = load_digits(return_X_y=True)
    images = images.reshape(-1, 1, 8, 8) / 16
    images, held_images, labels, held_labels = train_test_split(images, labels, test_size=0.2, random_state=0)
    return Shuffled(images, labels, batch_size), [(held_images, held_labels)]
