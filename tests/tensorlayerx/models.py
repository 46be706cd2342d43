"""Small models in the idiom of TensorLayerX's tutorials, with data for them."""

import numpy as np


def mlp(tlx, dropout=0.3):
    class MLP(tlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout1 = tlx.nn.Dropout(p=dropout)
            self.linear1 = tlx.nn.Linear(out_features=8, act=tlx.nn.ReLU, in_features=8)
            self.dropout2 = tlx.nn.Dropout(p=dropout)
            self.linear2 = tlx.nn.Linear(out_features=6, act="tanh", in_features=8)
            self.linear3 = tlx.nn.Linear(out_features=3, in_features=6)

        def forward(self, x):
            z = self.linear1(self.dropout1(x))
            z = self.linear2(self.dropout2(z))
            return self.linear3(z)

    return filled(tlx, MLP())


def cnn(tlx, dropout=0.3):
    class CNN(tlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = tlx.nn.Conv2d(4, (3, 3), (1, 1), padding="SAME", b_init=None, in_channels=2)
            self.bn = tlx.nn.BatchNorm2d(num_features=4, act=tlx.nn.ReLU)
            self.pool = tlx.nn.MaxPool2d((2, 2), (2, 2), padding="VALID")
            self.flatten = tlx.nn.Flatten()
            self.head = tlx.nn.Sequential([tlx.nn.Dropout(dropout), tlx.nn.Linear(3, in_features=24)])

        def forward(self, x):
            return self.head(self.flatten(self.pool(self.bn(self.conv(x)))))

    return filled(tlx, CNN())


def lstm(tlx, dropout=0.3):
    class Sentiment(tlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = tlx.nn.Embedding(num_embeddings=7, embedding_dim=4)
            self.lstm = tlx.nn.LSTM(input_size=4, hidden_size=5, num_layers=2, batch_first=True)
            self.dropout = tlx.nn.Dropout(dropout)
            self.linear = tlx.nn.Linear(out_features=3, in_features=5)

        def forward(self, x):
            x, _ = self.lstm(self.embedding(x))
            return self.linear(self.dropout(tlx.reduce_mean(x, axis=1)))

    return filled(tlx, Sentiment())


TUTORIALS = {"mlp": mlp, "cnn": cnn, "lstm": lstm}


def filled(tlx, net):
    """With the same weights every time."""
    rng = np.random.default_rng(0)
    for weight in net.trainable_weights:
        assign(tlx, weight, rng.normal(0, 0.5, tuple(weight.shape)))
    return net


def assign(tlx, weight, values):
    values = tlx.convert_to_tensor(np.asarray(values, "float32"))
    weight.assign(values) if tlx.BACKEND == "tensorflow" else weight.data.copy_(values)


def arrays(name, size=24):
    rng = np.random.default_rng(1)
    if name == "lstm":
        inputs = rng.integers(0, 7, (size, 3))
    else:
        inputs = rng.normal(size=(size, 8) if name == "mlp" else (size, 4, 6, 2)).astype("float32")
    return inputs, rng.integers(0, 3, size)


def loader(tlx, name):
    inputs, labels = arrays(name)

    class Items(tlx.dataflow.Dataset):
        def __getitem__(self, index):
            return inputs[index], labels[index]

        def __len__(self):
            return len(labels)

    return tlx.dataflow.DataLoader(Items(), batch_size=8)


def values(tlx, weights):
    return [np.array(tlx.convert_to_numpy(weight)) for weight in weights]


class TorchMomentum:
    """TensorLayerX's optimizers on torch call functions whose arguments have changed since."""

    def __init__(self, weights):
        import torch

        self.inner = torch.optim.SGD(weights, lr=0.1, momentum=0.9)

    def gradient(self, loss, weights):
        self.inner.zero_grad()
        loss.backward()
        return [weight.grad for weight in weights]

    def apply_gradients(self, pairs):
        self.inner.step()


def reference_optimizer(tlx, net):
    return TorchMomentum(net.trainable_weights) if tlx.BACKEND == "torch" else tlx.optimizers.Momentum(0.1, 0.9)


def trained_by_tensorlayerx(tlx, name, epochs, **options):
    """The model after its own step with a rate of 0.1 and a momentum of 0.9, and the loss of each batch."""
    net = TUTORIALS[name](tlx, **options)
    with_loss = tlx.model.WithLoss(net, tlx.losses.softmax_cross_entropy_with_logits)
    step = tlx.model.TrainOneStep(with_loss, reference_optimizer(tlx, net), net.trainable_weights)
    tlx.set_seed(1)
    return net, [step(x, y) for _ in range(epochs) for x, y in loader(tlx, name)]
