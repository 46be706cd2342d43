"""MindSpore's cells and autodiff."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mindspore
from mindspore import nn

from unistep._utils.errors import UnsupportedError
from unistep._utils.signals import overrule_c_handlers
from unistep.backends._blocks import SpreadLayer
from unistep.backends._capabilities.bridge import BRIDGE, BridgeSupport
from unistep.backends._capabilities.loss_ops import LOSS_OPS, LossAnalyzer
from unistep.backends._capabilities.native import NATIVE, NativeReader
from unistep.backends._capabilities.stack import STACK, StackOps
from unistep.backends._interface.backend import Caster, Gradients, Module, Problem, RandomSource, normalizes
from unistep.backends._interface.layout import Layout
from unistep.backends._interface.tensors import Tensor
from unistep.backends._mindspore import generators, precision
from unistep.backends._mindspore.compiling import MindSporeCompiler
from unistep.backends._mindspore.tensors import MindSporeTensors
from unistep.backends._mindspore.usage import Usage, leaves_of
from unistep.backends._shared.layer_tree import LayerTreeBackend


class MindSporeBackend(LayerTreeBackend):
    name = "mindspore"
    children, parameters = "_cells", "_params"
    tensors = MindSporeTensors()

    def __init__(self) -> None:
        # Under NumPy 2 some operations, such as Embedding, raise SystemError if they are the first to run.
        mindspore.ops.ones(2) * 2
        overrule_c_handlers(mindspore.__path__)  # Its first operation and each compilation turn Ctrl-C into SIGTERM.

    def is_module(self, thing: object) -> bool:
        return isinstance(thing, nn.Cell)

    def layers(self, module: Module) -> list[tuple[str, Module]]:
        return list(module.cells_and_names())

    def own_weights(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        found = list(layer.parameters_and_names(expand=False))
        if isinstance(layer, nn.EmbeddingLookup) and layer.sparse and layer.embedding_table.requires_grad:
            raise UnsupportedError(
                "MindSpore gives the gradient of EmbeddingLookup(sparse=True) as rows without their indices. "
                "Use sparse=False, or nn.Embedding."
            )
        return found

    def is_trainable(self, thing: object) -> bool:
        return isinstance(thing, mindspore.Parameter) and bool(thing.requires_grad)

    def own_mutable_buffers(self, layer: Module) -> dict[str, Tensor]:
        found = dict(layer.named_buffers(recurse=False))
        if normalizes(layer):
            # MindSpore keeps BatchNorm's averages as parameters that take no gradient.
            found.update((name, w) for name, w in layer.parameters_and_names(expand=False) if not w.requires_grad)
        return found

    def own_buffers(self, layer: Module) -> Sequence[tuple[str, Tensor]]:
        transient = layer._non_persistent_buffers_set
        return [(name, buffer) for name, buffer in layer.named_buffers(recurse=False) if name not in transient]

    def replace_buffer(self, layer: Module, name: str, tensor: Tensor) -> None:
        if isinstance(tensor, mindspore.Parameter):
            setattr(layer, name, tensor)
        else:  # A cell refuses an assignment to a buffer.
            layer.register_buffer(name, tensor, persistent=name in dict(self.own_buffers(layer)))

    def snapshot_tensor(self, tensor: Tensor) -> Callable[[], None]:
        return functools.partial(tensor.assign_value, self.tensors.snapshot(tensor))

    def set_trainable(
        self, module: Module, flags: Sequence[tuple[Tensor, bool]], frozen_layers: Collection[str] | None
    ) -> None:
        for weight, flag in flags:
            if self.is_trainable(weight) != flag:
                weight.requires_grad = flag

    def no_gradients(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()  # Nothing is recorded outside value_and_grad.

    def random_sources(self, modules: Mapping[str, Module]) -> dict[str, RandomSource]:
        return generators.sources()

    def unreadable_random_layers(self, module: Module) -> list[str]:
        layers = self.layers(module)
        seeded = {id(inner) for _, stack in layers if isinstance(stack, SpreadLayer) for _, inner in self.layers(stack)}
        return [path for path, layer in layers if generators.draws_unseen(layer) and id(layer) not in seeded]

    def mixed_precision(self, dtype: str, modules: Sequence[Module], device: str) -> AbstractContextManager[Caster]:
        return precision.mixed(dtype, device)

    def set_mode(self, module: Module, training: bool) -> None:
        module.set_train(training)

    def layout(self, layer: Module, name: str, shape: tuple[int, ...]) -> Layout | None:
        if name != "weight" or len(shape) != 4:
            return None
        if isinstance(layer, nn.Conv1d | nn.Conv1dTranspose):
            return Layout.of(shape, shape=(shape[0], shape[1], shape[3]))
        if isinstance(layer, nn.Conv2d) and layer.data_format == "NHWC":
            return Layout.of(shape, (0, 3, 1, 2))
        return None

    def metric_adds_up(self, metric: object) -> bool:
        # Its classifiers' metrics keep the number of classes among their counts, and several keep only one batch.
        return type(metric) in (mindspore.train.MAE, mindspore.train.MSE, mindspore.train.Perplexity)

    def compiler(self) -> MindSporeCompiler:
        return MindSporeCompiler()

    def differentiate(self, problem: Problem) -> tuple[Tensor, Any, Gradients]:
        if mindspore.get_context("mode") == mindspore.GRAPH_MODE:
            raise UnsupportedError(
                "A step needs MindSpore's PYNATIVE_MODE. To compile the model, put @mindspore.jit on its construct."
            )
        targets = list(problem.inputs) or problem.weights()
        if problem.inputs:
            live = targets = [self.tensors.snapshot(tensor) for tensor in targets]
        else:
            live = [w for w in targets if self.is_trainable(w)]
        usage = Usage(live)
        # MindSpore's has_aux rejects None, floats and objects, so aux leaves by the side.
        seen: list[Any] = []
        failure: list[BaseException] = []

        def loss_alone(*inputs: Tensor) -> Tensor:
            try:
                leaves = leaves_of(inputs)  # Now, since an operation in place gives an input another node.
                loss, aux = problem.split(problem.forward(*inputs))
                usage.follow([loss], leaves or leaves_of(live))
                seen.append(aux)
            except BaseException as error:
                # An error that passes through value_and_grad leaves MindSpore recording for good, and later
                # even indexing fails. So the call ends normally, and the error is raised after it.
                failure.append(error)
                return mindspore.Tensor(0.0)
            return loss

        if problem.inputs:
            loss, grads = mindspore.value_and_grad(loss_alone, tuple(range(len(targets))))(*targets)
            grads = grads if isinstance(grads, tuple) else (grads,)
        elif live:
            with usage.watching_recomputation():
                loss, grads = mindspore.value_and_grad(loss_alone, None, live)()
        else:
            loss, grads = loss_alone(), ()
        if failure:
            raise failure.pop()
        found = dict(zip(map(id, live), usage.of(grads), strict=True))
        return loss, seen.pop(), [found.get(id(target)) for target in targets]

    @BRIDGE.provider
    def _load_bridge(self) -> BridgeSupport:
        from unistep.backends._mindspore import bridge

        return bridge

    @NATIVE.provider
    def _load_native(self) -> NativeReader:
        from unistep.backends._mindspore import native

        return native

    @STACK.provider
    def _load_stack(self) -> StackOps:
        from unistep.backends._mindspore import stack

        return stack

    @LOSS_OPS.provider
    def _load_loss_ops(self) -> type[LossAnalyzer]:
        from unistep.backends._mindspore import loss_ops

        return loss_ops.MindSporeLossAnalyzer
