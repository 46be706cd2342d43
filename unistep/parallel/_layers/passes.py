"""This rank's blocks as the steps of one forward pass and of its backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from unistep._tracing.program import HALF_TYPES
from unistep._utils.errors import InvalidTypeError, InvalidValueError, UnsupportedError, type_name
from unistep.backends._capabilities.stack import Block
from unistep.backends._interface.backend import Backend, Gradients
from unistep.backends._interface.tensors import Tensor
from unistep.parallel._layers import seeds
from unistep.parallel._layers.grid import Step
from unistep.parallel._layers.options import Options
from unistep.parallel._layers.solver import Equation


class Call(NamedTuple):
    training: bool
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    seed: int
    wants_gradients: bool
    dtype: str = ""  # The input's, in which the blocks get their states and the caller its results.


class Passes:
    def __init__(self, backend: Backend, blocks: Mapping[int, Block], options: Options, call: Call) -> None:
        self._tensors, self._part, self._bridge = backend.tensors, seeds.stack_part(backend), backend.part("bridge", "")
        self._blocks, self._options, self._call, self.dtype = blocks, options, call, call.dtype
        self._stand_ins: dict[Step, dict[int, Tensor]] = {}  # For a block's tensors, by their places.
        self._inputs: dict[int, Tensor] = {}
        self._pullbacks: dict[Step, Callable[..., Gradients]] = {}
        self._gradients: dict[int, Gradients] = {}

    @property
    def forward(self) -> Equation:
        return Equation(self._step, self._closing_step, self.squares)

    @property
    def backward(self) -> Equation:
        return Equation(self._step_back, self._closing_step_back, self.squares)

    def addends(self, index: int) -> list[Tensor]:
        """What of a layer goes into a mean, in a type in which a long sum does not overflow."""
        block = self._blocks[index]
        with self._part.unrecorded():
            return [self.widened(self._part.constant(block.tensors[place])) for place in self._averaged(block)]

    def widened(self, tensor: Tensor) -> Tensor:
        """In a half type, a deep stack's small steps would be rounded away."""
        is_half = self._tensors.describe(tensor).dtype in HALF_TYPES
        return self.unrecorded(self._tensors.cast, tensor, "float32") if is_half else tensor

    def narrowed(self, state: Tensor) -> Tensor:
        return self._tensors.cast(state, self.dtype) if self.dtype in HALF_TYPES else state

    def use_mean(self, step: Step, means: Sequence[Tensor]) -> None:
        block = self._blocks[step.first]
        self._stand_ins[step] = {
            place: self._in_type_of(block.tensors[place], mean)
            for place, mean in zip(self._averaged(block), means, strict=True)
        }

    def linearize(self, step: Step) -> None:
        """Record a coarse step at the forward solution. The backward pass would be too late: autocast has ended."""
        state = self._inputs[step.first]
        if spatial := self._options.spatial:
            for level in range(step.level):
                state = self.unrecorded(spatial[0], state, level)
        self._record(step, state, is_closing=False)

    def take_gradients(self) -> Gradients:
        """Those of the blocks' weights, in order."""
        return [grad for index in self._blocks for grad in self._gradients.pop(index)]

    def unrecorded(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        with self._part.unrecorded():
            return function(*arguments)

    def squares(self, states: Sequence[Tensor]) -> list[float]:
        tensors, library = self._tensors, self._tensors.library
        widest = tensors.widest_type(tensors.describe(states[0]).device)
        wide = (library.reshape(tensors.cast(state, widest), (-1,)) for state in states)
        # One read for all, since each waits for the device.
        return list(map(float, tensors.to_numpy(library.stack([tensors.sum(x * x, (0,)) for x in wide])).ravel()))

    def check(self, index: int, state: Tensor) -> None:
        """Raise if a block does what would spoil the solve without a word."""
        step, block, state = Step(0, index, index + 1), self._blocks[index], self._tensors.copy(state)
        is_unchanged = self._bridge.watch(state)
        first = self._step(step, state)
        if is_unchanged is not None and not is_unchanged():
            raise InvalidValueError(f"Block {index} writes to its input, which is needed again. Drop inplace=True.")
        with self._setting(step, is_closing=False):
            if block.uses_outside_weights(lambda: self._advance(step, self._part.constant(state))):
                raise UnsupportedError(
                    f"Block {index} uses a tensor that needs a gradient and is none of its weights, and a "
                    "LayerParallel could give it none. Detach it, or join it to the stack's input."
                )
        if block.adds_to_loss():
            raise UnsupportedError(
                f"Block {index} adds to the loss, by add_loss or an activity_regularizer, and a LayerParallel cannot "
                "carry that term between ranks. Regularize its weights instead."
            )
        if self._options.levels > 1:
            # Some kernels add in no fixed order, so rounding is let through.
            jump, size = self.squares([self._step(step, state) - first, first - state])
            if jump > 1e-4 * size:
                raise UnsupportedError(
                    f"Block {index} gives two results for one input and one seed, so the iterations could not "
                    "converge. Draw with the framework's dropout layers or its default generator, and not with "
                    "tf.nn.dropout, mindspore.ops.dropout or a generator of your own. Or use levels=1."
                )

    def _step(self, step: Step, state: Tensor) -> Tensor:
        with self._part.unrecorded(), self._setting(step, is_closing=False):
            return self._advance(step, state)

    def _closing_step(self, step: Step, state: Tensor) -> Tensor:
        if self._call.wants_gradients:
            self._inputs[step.first] = state
            return self._record(step, state, is_closing=True)
        with self._part.unrecorded(), self._setting(step, is_closing=True):
            return self._advance(step, state)

    def _step_back(self, step: Step, grad: Tensor) -> Tensor:
        with self._setting(step, is_closing=False):  # A block with checkpoints runs forward again in there.
            return self._dense(self._pullbacks[step]([grad], of_weights=False)[0])

    def _closing_step_back(self, step: Step, grad: Tensor) -> Tensor:
        block, twins = self._blocks[step.first], self._stand_ins[step]
        with self._setting(step, is_closing=False):
            of_input, *grads = self._pullbacks[step]([grad])
        of_twins = {
            id(block.tensors[place]): each for place, each in zip(twins, grads[len(block.weights) :], strict=True)
        }
        # A layer that keeps a weight in a second place may have used the weight itself.
        self._gradients[step.first] = [
            twin if own is None else own if twin is None else self._dense(own) + self._dense(twin)
            for own, twin in zip(grads, (of_twins.get(id(weight)) for weight in block.weights), strict=False)
        ]
        return self._dense(of_input)

    def _record(self, step: Step, state: Tensor, *, is_closing: bool) -> Tensor:
        block, source, results = self._blocks[step.first], self._part.constant(state), []
        twins = {} if step in self._stand_ins else self._stand_ins.setdefault(step, block.hookless())

        def advance() -> list[Tensor]:
            results.append(self._advance(step, source))
            return results

        with self._setting(step, is_closing=is_closing):
            self._pullbacks[step] = self._part.record(advance, [source], [*block.weights, *twins.values()])
        return self._part.constant(results[0])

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
        size = (step.stop - step.first) * self._options.step_size
        return state + self._part.scaled(self._in_type_of(state, change), size)

    @contextlib.contextmanager
    def _setting(self, step: Step, *, is_closing: bool) -> Iterator[None]:
        """A layer draws the same numbers each time, and only its closing step has its real statistics to move."""
        block, values = self._blocks[step.first], dict(self._stand_ins.get(step, ()))
        if block.moving and not is_closing:
            with self._part.unrecorded():
                values |= {p: self._tensors.snapshot(values.get(p, block.tensors[p])) for p in block.moving}
        seeds.seed(self._part, number := seeds.mixed(self._call.seed, step.first))
        with block.replaced(values), block.seeded(number):
            yield

    def _averaged(self, block: Block) -> list[int]:
        return [place for place, tensor in enumerate(block.tensors) if "float" in str(tensor.dtype).lower()]

    def _in_type_of(self, model: Tensor, tensor: Tensor) -> Tensor:
        return (
            tensor if tensor.dtype == model.dtype else self._tensors.cast(tensor, self._tensors.describe(model).dtype)
        )

    def _dense(self, grad: Tensor) -> Tensor:
        return self._tensors.sparse.to_dense(grad) if self._tensors.sparse.is_sparse(grad) else grad
