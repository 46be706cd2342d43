"""Finds the backend, the modules and the weights of what a user passes as a network, and checks its loss.

A network is a framework's module, a bound method of one, a `WithLoss` that holds several, or a plain function.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

import numpy as np

from unistep._utils.errors import InvalidTypeError, InvalidValueError, type_name
from unistep.backends import _registry
from unistep.backends._interface.backend import Backend, Gradients, Module, WeightInfo
from unistep.backends._interface.tensors import ITEM_SIZE, PART_TYPE, Array, Tensor
from unistep.backends._shared.layer_tree import LayerTreeBackend
from unistep.backends._shared.weights import merged, prefixed, with_layouts

NO_WEIGHTS = "There are no trainable weights. Unfreeze some, build the model by calling it once, or pass train_weights."


class Composite:
    """The base of `WithLoss`, which holds networks. It is not an ABC, because those are slow in `isinstance`."""

    @property
    def backbone_network(self) -> Any:
        raise NotImplementedError

    def __unistep_members__(self, wanted: Callable[[Any], bool]) -> dict[str, Any]:
        """Its members that are `wanted`, by the prefix of their weights' names. The backbone's prefix is empty."""
        raise NotImplementedError


def _members(net: object, wanted: Callable[[Any], bool]) -> dict[str, Any]:
    net = net.__self__ if type(net) is MethodType else net
    return net.__unistep_members__(wanted) if isinstance(net, Composite) else {"": net} if wanted(net) else {}


def root(net: object) -> object:
    """The main network: a `WithLoss`'s backbone, or the model of a bound method."""
    net = net.__self__ if type(net) is MethodType else net
    while isinstance(net, Composite):
        net = net.backbone_network
        net = net.__self__ if type(net) is MethodType else net
    return net


def backend_hints(label: str, net: object) -> list[tuple[str, object]]:
    """What `_registry.resolve` needs to find the backend of `net`."""
    if not isinstance(net, Composite):
        return [(label, root(net))]
    return [(prefix.rstrip(".") or "The backbone", part) for prefix, part in net.__unistep_members__(callable).items()]


def modules_of(backend: Backend, net: object) -> dict[str, Module]:
    """By the prefix of their weights' names."""
    return _members(net, backend.is_module)


# Weights


def all_weights(backend: Backend, net: object, reached: Mapping[str, Module] | None = None) -> list[WeightInfo]:
    """Frozen ones too, each once. `reached` has further models that the network calls, by prefix."""
    modules = {**modules_of(backend, net), **(reached or {})}.items()
    infos = [
        prefixed(prefix, info)
        for prefix, module in modules
        for info in with_layouts(backend, module, backend.weights(module))
    ]
    # A `WithLoss` can hold variables itself, such as a learnt temperature.
    for prefix, weight in _members(net, backend.is_trainable).items():
        infos.append(WeightInfo(prefix.rstrip("."), backend.tensors.as_weight(weight)))
    return merged(infos, backend.tensors.identity)


class NamedWeights(dict[str, Tensor]):
    """A dict of weights that remembers what their layers say of them, for `bind` and `train_weights`."""

    def __init__(self, infos: Iterable[WeightInfo]) -> None:
        infos = list(infos)
        super().__init__((info.name, info.weight) for info in infos)
        self.infos_by_id = {id(info.weight): info for info in infos}


def named_weights(net: Any) -> dict[str, Tensor]:
    """A model's trainable weights, by names that follow from its structure. A tied weight is listed once."""
    return NamedWeights(info for info in weights_of(net)[1] if info.trainable)


def trainable_weights(net: Any) -> list[Tensor]:
    """A model's trainable weights, in the order of `named_weights`."""
    return list(named_weights(net).values())


def to_numpy(tensor: Tensor) -> Array:
    """A dense copy of a tensor on the host. bfloat16, which NumPy lacks, becomes float32."""
    if isinstance(tensor, np.ndarray | np.generic | int | float):
        return np.array(tensor)
    return _registry.backend_of("The argument of to_numpy", tensor).tensors.to_numpy(tensor)


def listed_infos(label: str, weights: object) -> list[WeightInfo]:
    """Like `listed_weights`, as `WeightInfo`s."""
    known = weights.infos_by_id if isinstance(weights, NamedWeights) else {}
    return [
        known.get(id(weight), WeightInfo(name, weight))._replace(name=name)
        for name, weight in zip(*listed_weights(label, weights), strict=True)
    ]


def trainable(backend: Backend, net: object) -> list[Tensor]:
    """The trainable ones among `all_weights`, found more quickly."""
    lists = [*filter(None, map(backend.trainable, _members(net, backend.is_module).values()))]
    if loose := _members(net, backend.is_trainable):
        lists.append(list(map(backend.tensors.as_weight, loose.values())))
    elif len(lists) == 1:
        return lists[0]
    return list({backend.tensors.identity(weight): weight for weights in lists for weight in weights}.values())


def weights_of(net: object) -> tuple[Backend, list[WeightInfo]]:
    """The weights of a model or a `WithLoss`, or the entries of a dict by name."""
    if isinstance(net, Mapping):
        infos = listed_infos("The dict of weights", net)
        return backend_of_weights([info.weight for info in infos]), infos
    backend = _registry.resolve(backend_hints("The model", net))
    if backend is None or not modules_of(backend, net):
        raise InvalidTypeError(
            f"Expected a model, a WithLoss of one, or a dict of weights by name, not {type_name(net)}."
        )
    return backend, all_weights(backend, net)


def listed_weights(label: str, weights: object) -> tuple[list[str], list[Tensor]]:
    """The names, empty where there are none, and the weights of a list, a generator or a dict."""
    if isinstance(weights, str) or not isinstance(weights, Iterable) or hasattr(weights, "shape"):
        raise InvalidTypeError(f"{label} must be a list, a generator or a dict of weights, not {type_name(weights)}.")
    items = list(weights.items() if hasattr(weights, "items") else weights)
    if not items:
        raise InvalidValueError(f"{label} is empty. If it was a generator, it has been used up. {NO_WEIGHTS}")
    if not all(isinstance(item, tuple) and len(item) == 2 for item in items):
        return [""] * len(items), _registry.as_weights(items)
    for name, _ in items:
        if not (isinstance(name, str) and name):
            raise InvalidTypeError(f"{label}: a weight's name must be a string that is not empty, not {name!r}.")
    return [name for name, _ in items], _registry.as_weights([weight for _, weight in items])


def backend_of_weights(weights: Sequence[Tensor], hints: Iterable[tuple[str, object]] = ()) -> Backend:
    backend = _registry.resolve([*hints, ("The first weight", weights[0])])
    backend = backend or _registry.backend_of("The first weight", weights[0])
    for index, weight in enumerate(weights):
        _registry.require_tensor(backend, f"Weight {index}", weight)
    return backend


def free_name(name: str, taken: Container[str]) -> str:
    """`name`, or `name#2` and so on where two models use it."""
    candidates = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def has_constraint(backend: Backend, module: Module) -> bool:
    """Whether a trainable weight has a Keras constraint. On torch that is on the variable, not on its parameter."""
    layers = [layer for _, layer in backend.layers(module)] if isinstance(backend, LayerTreeBackend) else []
    variables = (variable for layer in layers for variable in getattr(layer, "trainable_variables", ()))
    return any(getattr(each, "constraint", None) is not None for each in (*backend.trainable(module), *variables))


def adapters_unmerged(backend: Backend, modules: Iterable[Module]) -> AbstractContextManager[None]:
    """A context in which the modules that may merge adapters into their weights are in training mode.

    A LoRA layer adds its adapter to its weight on `eval()`, and subtracts it on `train()`. That is right only if the
    adapter has not changed in between. So weights are written, and read for a checkpoint, in training mode.
    """
    merging = [module for module in modules if not backend.is_training(module) and backend.may_merge_adapters(module)]
    return _in_training_mode(backend, merging) if merging else contextlib.nullcontext()


@contextlib.contextmanager
def _in_training_mode(backend: Backend, modules: Iterable[Module]) -> Iterator[None]:
    with contextlib.ExitStack() as modes:
        for module in modules:
            modes.enter_context(backend.training(module))
        yield


# Losses


def check_loss(backend: Backend, loss: object) -> None:
    if backend.tensors.is_plain_scalar(loss):
        return
    if isinstance(loss, tuple | list):
        raise InvalidTypeError(
            f"The loss is a {type_name(loss)}, not a scalar. To return (loss, aux), pass has_aux=True."
        )
    if isinstance(loss, int | float) and not backend.tensors.owns(loss):
        raise InvalidTypeError("The loss is a Python number, which depends on no weight. Return the tensor itself.")
    _registry.require_tensor(backend, "The loss", loss)
    info = backend.tensors.describe(loss)
    if info.size != 1:
        raise InvalidValueError(f"The loss must be a scalar, but has shape {info.shape}. Take its mean or its sum.")
    if info.dtype not in ITEM_SIZE or info.dtype in PART_TYPE:
        raise InvalidTypeError(f"The loss must be a real floating-point number, not {info.dtype}.")


def check_dependence(grads: Gradients, target: str) -> None:
    if (not grads or grads[0] is None) and all(grad is None for grad in grads):
        raise InvalidValueError(
            f"The loss depends on no {target} that is being differentiated. Look for a detach, a stop_gradient, a "
            "trip through NumPy, an operation without a gradient such as argmax, or frozen weights."
        )
