"""What `tf.function` freezes of TensorLayerX's layers, and what they must not do inside it."""

from __future__ import annotations

from collections.abc import Iterable

from unistep.backends._interface.backend import Module
from unistep.backends._interface.compilers import CompilerError, Job, NotBuiltError, Program, names_behind, nested_code
from unistep.backends._keras import calls
from unistep.backends._tensorflow.compiling import TensorFlowCompiler
from unistep.backends._tensorflow.graphs import seeding
from unistep.backends._tensorlayerx import dropout, modes, stock

_OF_A_LAYER = ("_layers", "_params", "_params_status", "is_train", "forward")
# Evaluating replaces the first, which a pass makes follow its layer anyway. A pass only writes the second.
_RENEWED = frozenset({"batchnorm", "masked_kernel"})
_IMPURE = (
    "set_train set_eval init_build build_graph _get_weights load_standard_weights save_standard_weights set_device"
)


class Compiler(TensorFlowCompiler):
    packages = (*TensorFlowCompiler.packages, stock.PACKAGE)  # type: ignore[assignment]
    pure_modules = (*TensorFlowCompiler.pure_modules, "tensorlayerx.backend.ops", "tensorlayerx.losses")
    impure_names = TensorFlowCompiler.impure_names.union(_IMPURE.split())

    def compile(self, job: Job) -> Program:
        layers = list(filter(stock.is_layer, job.objects))
        names = {name for each in job.functions for code in nested_code(each.__code__) for name in code.co_names}
        if layers or "get_tensor_shape" in names:
            if any(None in shape for shape in job.shapes):
                raise CompilerError("TensorLayerX reads shapes as numbers")
            job = job._replace(names={*job.names, "shape"})
        if any(map(dropout.has_dropout, layers)):
            job.watch("the global seed", seeding)
        with modes.in_mode(layers, None), calls.overriding(layers, "build", _refuse_to_build):
            return super().compile(job)

    def attributes(self, thing: object) -> Iterable[str] | None:
        if stock.is_layer(thing):
            return (*_OF_A_LAYER, *sorted(names_behind(type(thing), ("forward",), (stock.PACKAGE,), object) - _RENEWED))
        if stock.is_operation(thing):
            return sorted(names_behind(type(thing), ("__call__",), (stock.PACKAGE,), object))
        return super().attributes(thing)


def _refuse_to_build(layer: Module, *args: object) -> None:
    raise NotBuiltError(f"the layer {layer.name!r} is not built")
