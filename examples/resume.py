"""Stop this with Ctrl-C at any moment, and run it again: it ends with the weights of a run that was never stopped.

UNISTEP_BACKEND=torch python resume.py      # or tensorflow, paddle, mindspore, jax
"""

import hashlib
import sys
from pathlib import Path

import digits
from networks import chosen_framework

import unistep
from unistep.callbacks import Checkpoint, CSVLog
from unistep.metrics import Accuracy
from unistep.optimizers import AdamW

EPOCHS = 4


def main():
    framework = chosen_framework()
    training, validation = digits.load()
    # MindSpore gives no way to read the random state of its dropout, so there a run with it cannot resume exactly.
    net = framework.cnn(dropout=0.0 if unistep.BACKEND == "mindspore" else 0.25)
    model = unistep.Model(net, framework.cross_entropy, AdamW(lr=0.02), Accuracy(), accumulate=2, ema=0.5)

    path = Path(f"runs/resume-{unistep.BACKEND}.safetensors")
    callbacks = [Checkpoint(path, every_batches=5), CSVLog(path.with_suffix(".csv"))]
    try:
        model.train(EPOCHS, training, validation, callbacks=callbacks, resume=path if path.exists() else None)
    except KeyboardInterrupt:
        sys.exit("Stopped. Run this again to go on.")

    weights = b"".join(unistep.to_numpy(weight).tobytes() for weight in unistep.trainable_weights(net))
    print("Digest of the weights:", hashlib.sha256(weights).hexdigest()[:16])


if __name__ == "__main__":
    main()
