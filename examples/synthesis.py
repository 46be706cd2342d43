"""Turns noise into a field with the multi-scale statistics of a photograph's foliage.

UNISTEP_BACKEND=torch python synthesis.py      # or tensorflow, paddle, mindspore, jax

The photograph is scikit-learn's china.jpg, by danielbuechele (https://www.flickr.com/photos/danielbuechele/), under
CC BY 2.0 (https://creativecommons.org/licenses/by/2.0/). It is cropped here, and turned to grey.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from networks import chosen_framework
from sklearn.datasets import load_sample_image

from unistep import to_numpy
from unistep.inverse import LossTerm, minimize

ANGLES = np.arange(4) * np.pi / 4


def wavelets(size, scale):
    """Periodic Morlet wavelets at this scale and the next, as matrices: `rows @ image @ columns` filters an image."""
    offsets = (np.arange(size)[:, None] - np.arange(size) + size // 2) % size - size // 2
    widths = np.repeat([0.8 * 2**scale, 1.6 * 2**scale], len(ANGLES))[:, None, None]
    angles = np.tile(ANGLES, 2)[:, None, None]
    envelope, phase = np.exp(-0.5 * (offsets / widths) ** 2) / widths, 1.9 * offsets / widths
    return envelope * np.exp(1j * phase * np.sin(angles)), envelope * np.exp(1j * phase * np.cos(angles))


def scale_statistics(framework, image, scale):
    """A function that gives a field's mean wavelet amplitudes, and how amplitudes and waves go together."""
    rows, columns = wavelets(len(image), scale)
    rows /= np.abs(rows @ image @ columns).std(axis=(1, 2), keepdims=True)  # So that every band counts alike.
    a, b, c, d = (framework.tensor(part.astype("float32")) for z in (rows, columns) for part in (z.real, z.imag))
    averaging = framework.tensor(np.full((image.size, 1), 1 / image.size, "float32"))

    def statistics(x):
        ax, bx = a @ x, b @ x
        real, imaginary = (framework.reshape(part, (len(rows), -1)) for part in (ax @ c - bx @ d, ax @ d + bx @ c))
        amplitude = (real * real + imaginary * imaginary + 1e-4) ** 0.5
        pairs = (amplitude, amplitude), (amplitude, real), (real, real)
        return [amplitude @ averaging, *(left @ framework.transpose(right) / image.size for left, right in pairs)]

    return statistics


def main(size=128, scales=4, iterations=200):
    framework = chosen_framework()
    grey = load_sample_image("china.jpg")[-size:, -size - 20 : -20].mean(axis=2)
    image = (grey - grey.mean()) / grey.std()
    target = framework.tensor(image.astype("float32"))

    def matching(statistics, name):
        wanted = statistics(target)

        def mismatch(x):
            return sum(framework.mean((got - want) ** 2) for got, want in zip(statistics(x), wanted, strict=True))

        return LossTerm(mismatch, name=name)

    terms = [matching(scale_statistics(framework, image, scale), f"scale {scale}") for scale in range(scales)]
    terms.append(matching(lambda x: [framework.mean(x**power) / power**2 for power in (1, 2, 3, 4)], "moments"))
    noise = np.random.default_rng(0).normal(scale=0.5, size=image.shape).astype("float32")
    result = minimize(terms, framework.tensor(noise), iterations=iterations, verbose=True)

    Path("runs").mkdir(exist_ok=True)
    result.plot("runs/synthesis-history.png")
    figure = Figure(figsize=(7.5, 2.8), layout="constrained")
    fields = {"photograph": image, "start": noise, "synthesis": to_numpy(result.x)}
    for panel, (title, field) in zip(figure.subplots(1, 3), fields.items(), strict=True):
        panel.imshow(field, cmap="gray", vmin=image.min(), vmax=np.percentile(image, 99.5))
        panel.set(title=title, xticks=[], yticks=[])
    figure.savefig("runs/synthesis.png")
    return result, image


if __name__ == "__main__":
    main()
