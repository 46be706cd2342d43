"""A rank's blocks as the solver's step function Φ(u) = u + h * block(u), and as its adjoint."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from unistep._tracing.program import HALF_TYPES
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep._utils.random_state import seed_globals
from unistep.backends._capabilities.bridge import BRIDGE
from unistep.backends._capabilities.stack import STACK, StackBlock
from unistep.backends._interface.backend import Backend, Gradients
from unistep.backends._interface.tensors import Tensor
from unistep.parallel._blocks import derive_seed
from unistep.parallel._mgrit import Dynamics, Step, Transfer


class StackCall(NamedTuple):
    """One call of a stack. It is the same on every rank."""

    training: bool
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    seed: int
    wants_gradients: bool
    dtype: str  # The input's. The blocks get their states in it, and the caller its results.
    step_size: float
    spatial: tuple[Transfer, Transfer] | None


class Propagator:
    """Lives for one forward pass and its backward pass, and keeps the graphs that the adjoint steps reuse."""

    def __init__(self, backend: Backend, blocks: Mapping[int, StackBlock], call: StackCall) -> None:
        self._tensors, self._ops, self._bridge = backend.tensors, backend.require(STACK), backend.require(BRIDGE)
        self._blocks, self._call, self.dtype = blocks, call, call.dtype
        self._substitutes: dict[Step, dict[int, Tensor]] = {}  # For some of a block's `tensors`, by index.
        self._inputs: dict[int, Tensor] = {}  # The forward solution, by layer.
        self._pullbacks: dict[Step, Callable[..., Gradients]] = {}
        self._gradients: dict[int, Gradients] = {}  # By layer.

    def dynamics(self, *, backward: bool) -> Dynamics:
        if backward:
            return Dynamics(self._adjoint_step, self._final_adjoint_step, self.squares)
        return Dynamics(self._step, self._final_step, self.squares)

    def tensors_to_average(self, index: int) -> list[Tensor]:
        """A block's floating-point tensors, in a type in which a long sum does not overflow."""
        block = self._blocks[index]
        with self._ops.no_grad():
            return [self.widened(self._ops.detach(block.tensors[i])) for i in self._float_indices(block)]

    def widened(self, tensor: Tensor) -> Tensor:
        """States are kept in at least float32: in a half type, a deep stack's small steps would be rounded away."""
        is_half = self._tensors.describe(tensor).dtype in HALF_TYPES
        return self.without_grad(self._tensors.cast, tensor, "float32") if is_half else tensor

    def narrowed(self, state: Tensor) -> Tensor:
        return self._tensors.cast(state, self.dtype) if self.dtype in HALF_TYPES else state

    def set_coarse_weights(self, step: Step, means: Sequence[Tensor]) -> None:
        block = self._blocks[step.first]
        self._substitutes[step] = {
            i: self._cast_like(block.tensors[i], mean)
            for i, mean in zip(self._float_indices(block), means, strict=True)
        }

    def linearize(self, step: Step) -> None:
        """Record a coarse step's graph at the forward solution. By the backward pass, autocast has ended."""
        state = self._inputs[step.first]
        if spatial := self._call.spatial:
            for level in range(step.level):
                state = self.without_grad(spatial[0], state, level)
        self._record(step, state, is_final=False)

    def take_gradients(self) -> Gradients:
        """The gradients of the blocks' trainable weights, in order."""
        return [grad for index in self._blocks for grad in self._gradients.pop(index)]

    def without_grad(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        with self._ops.no_grad():
            return function(*arguments)

    def squares(self, states: Sequence[Tensor]) -> list[float]:
        tensors, library = self._tensors, self._tensors.library
        widest = tensors.widest_type(tensors.describe(states[0]).device)
        wide = (library.reshape(tensors.cast(state, widest), (-1,)) for state in states)
        # One copy to the host for all, since each copy waits for the device.
        return list(map(float, tensors.to_numpy(library.stack([tensors.sum(x * x, (0,)) for x in wide])).ravel()))

    def check_block(self, index: int, state: Tensor, *, must_repeat: bool) -> None:
        """Raise if a block would silently spoil the solve. With `must_repeat`, it must also be deterministic."""
        step, block, state = Step(0, index, index + 1), self._blocks[index], self._tensors.copy(state)
        is_unchanged = self._bridge.watch(state)
        first = self._step(step, state)
        if is_unchanged is not None and not is_unchanged():
            raise InvalidValueError(f"Block {index} writes to its input, which is needed again. Drop inplace=True.")
        with self._running(step, is_final=False):
            if block.uses_outside_weights(lambda: self._advance(step, self._ops.detach(state))):
                raise UnsupportedError(
                    f"Block {index} uses a tensor that needs a gradient and is none of its weights, and a "
                    "LayerParallel could give it none. Detach it, or join it to the stack's input."
                )
        if block.adds_to_loss():
            raise UnsupportedError(
                f"Block {index} adds to the loss, by add_loss or an activity_regularizer, and a LayerParallel cannot "
                "carry that term between ranks. Regularize its weights instead."
            )
        if must_repeat:
            # Some kernels add in no fixed order, so differences of rounding are allowed.
            difference, size = self.squares([self._step(step, state) - first, first - state])
            if difference > 1e-4 * size:
                raise UnsupportedError(
                    f"Block {index} gives two results for one input and one seed, so the iterations could not "
                    "converge. Draw with the framework's dropout layers or its default generator, and not with "
                    "tf.nn.dropout, mindspore.ops.dropout or a generator of your own. Or use levels=1."
                )

    def _step(self, step: Step, state: Tensor) -> Tensor:
        with self._ops.no_grad(), self._running(step, is_final=False):
            return self._advance(step, state)

    def _final_step(self, step: Step, state: Tensor) -> Tensor:
        if self._call.wants_gradients:
            self._inputs[step.first] = state
            return self._record(step, state, is_final=True)
        with self._ops.no_grad(), self._running(step, is_final=True):
            return self._advance(step, state)

    def _adjoint_step(self, step: Step, grad: Tensor) -> Tensor:
        with self._running(step, is_final=False):  # Activation checkpointing runs the block again here.
            return self._dense(self._pullbacks[step]([grad], of_weights=False)[0])

    def _final_adjoint_step(self, step: Step, grad: Tensor) -> Tensor:
        block, substitutes = self._blocks[step.first], self._substitutes[step]
        with self._running(step, is_final=False):
            of_input, *grads = self._pullbacks[step]([grad])
        by_weight = {
            id(block.tensors[i]): each for i, each in zip(substitutes, grads[len(block.weights) :], strict=True)
        }
        # A layer that keeps a second reference to a weight may have used the weight and not its substitute.
        self._gradients[step.first] = [
            other if own is None else own if other is None else self._dense(own) + self._dense(other)
            for own, other in zip(grads, (by_weight.get(id(weight)) for weight in block.weights), strict=False)
        ]
        return self._dense(of_input)

    def _record(self, step: Step, state: Tensor, *, is_final: bool) -> Tensor:
        block, source, results = self._blocks[step.first], self._ops.detach(state), []
        substitutes = {} if step in self._substitutes else self._substitutes.setdefault(step, block.hook_free_weights())

        def advance() -> list[Tensor]:
            results.append(self._advance(step, source))
            return results

        with self._running(step, is_final=is_final):
            self._pullbacks[step] = self._ops.record(advance, [source], [*block.weights, *substitutes.values()])
        return self._ops.detach(results[0])

    def _advance(self, step: Step, state: Tensor) -> Tensor:
        call = self._call
        change = self._blocks[step.first].call(self.narrowed(state), call.training, call.args, call.kwargs)
        if not self._tensors.owns(change):
            raise InvalidTypeError(f"Block {step.first} must return one tensor, not {type_name(change)}.")
        if tuple(change.shape) != tuple(state.shape):
            raise InvalidValueError(
                f"Block {step.first} turns the shape {tuple(state.shape)} into {tuple(change.shape)}, but its result "
                "is added to its input. Change shapes in the layers before or after the stack."
            )
        size = (step.stop - step.first) * self._call.step_size
        return state + self._ops.scale(self._cast_like(state, change), size)

    @contextlib.contextmanager
    def _running(self, step: Step, *, is_final: bool) -> Iterator[None]:
        """Each run of a layer draws the same random numbers, and only its final step changes its real buffers."""
        block, values = self._blocks[step.first], dict(self._substitutes.get(step, ()))
        if block.mutable and not is_final:
            with self._ops.no_grad():
                values |= {i: self._tensors.snapshot(values.get(i, block.tensors[i])) for i in block.mutable}
        self._ops.seed(seed := derive_seed(self._call.seed, step.first))
        seed_globals(python=seed, numpy=seed)
        with block.substituting(values), block.seeded(seed):
            yield

    def _float_indices(self, block: StackBlock) -> list[int]:
        return [i for i, tensor in enumerate(block.tensors) if "float" in str(tensor.dtype).lower()]

    def _cast_like(self, like: Tensor, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype == like.dtype else self._tensors.cast(tensor, self._tensors.describe(like).dtype)

    def _dense(self, grad: Tensor) -> Tensor:
        return self._tensors.sparse.to_dense(grad) if self._tensors.sparse.is_sparse(grad) else grad
