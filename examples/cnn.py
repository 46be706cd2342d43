"""Train a CNN with BatchNorm and dropout on the digits, and keep its best epoch.

UNISTEP_BACKEND=torch python cnn.py      # or tensorflow, paddle, mindspore, jax
"""

import digits
from networks import chosen_framework

from unistep import Model
from unistep.callbacks import CSVLog, EarlyStop
from unistep.metrics import F1, Accuracy
from unistep.optimizers import AdamW
from unistep.schedules import WarmupCosine

EPOCHS = 8


def main():
    framework = chosen_framework()
    training, validation = digits.load()
    optimizer = AdamW(lr=WarmupCosine(0.03, warmup_steps=5, total_steps=EPOCHS * len(training)))
    model = Model(framework.cnn(dropout=0.25), framework.cross_entropy, optimizer, metrics=[Accuracy(), F1()])

    callbacks = [EarlyStop("val_loss", patience=3, restore_best=True), CSVLog("runs/cnn.csv")]
    history = model.train(EPOCHS, training, validation, callbacks=callbacks)
    history.plot("runs/cnn.png")
    model.save_weights("runs/cnn.safetensors")

    images, labels = validation[0]
    print(f"Validation accuracy: {model.eval(validation)['accuracy']:.1%}")
    print("Guesses:", model.predict(images[:10]).argmax(axis=1), "Labels:", labels[:10])


if __name__ == "__main__":
    main()
