"""Support for Hugging Face transformers' models, which are recognized by their base class, without an import."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from unistep._utils.errors import InvalidTypeError, InvalidValueError

IGNORED = -100  # The label that their losses leave out, as torch's and Paddle's do by default.
_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds")
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# torch's losses that take the classes on axis 1.
_CLASSES_SECOND = ("CrossEntropyLoss", "NLLLoss", "cross_entropy", "nll_loss")


def model_in(network: Any) -> Any:
    """The transformers model that `network` is, or that it wraps and is called like: PEFT, torch.compile, DDP."""
    if not hasattr(network, "named_modules"):
        return None
    model = next((module for module in network.modules() if _is_pretrained(type(module))), None)
    if model is None or model is network:
        return model
    first = next(iter(_parameters(network).values()), None)
    is_alike = first is not None and (first.kind in _VARIADIC or first.name in ("input_ids", model.main_input_name))
    return model if is_alike else None


def is_encoder_decoder(model: Any) -> bool:
    """Whether its decoder is fed the labels. That of a classifier such as BART's is not."""
    return bool(getattr(model.config, "is_encoder_decoder", False) and model.can_generate())


def is_causal(model: Any) -> bool:
    """Whether it is a language model whose output at a position is for the next token."""
    return bool(model.can_generate()) and not is_encoder_decoder(model)


def loss_of(output: Any, with_aux: bool) -> Any:
    """The loss, or `(loss, logits)`, from a mapping with "loss" or from a tuple that starts with the loss."""
    if not isinstance(output, Mapping):
        return (output[:2] if with_aux else output[0]) if isinstance(output, tuple) else output
    if "loss" not in output:
        raise InvalidTypeError(
            f"The result has the keys {list(output)}, and no 'loss'. A transformers model gives one only if the "
            "batch has labels."
        )
    return (output["loss"], logits_of(output)) if with_aux else output["loss"]


def logits_of(output: Any) -> Any:
    return output["logits"] if isinstance(output, Mapping) and "logits" in output else output


class TransformersAdapter:
    """Splits a batch between a transformers model and a loss that is given beside it."""

    def __init__(self, model: Any) -> None:
        self._is_causal = is_causal(model)
        self._model = model if is_encoder_decoder(model) else None

    def inputs(self, network: Any, args: Sequence[Any], kwargs: Mapping[str, Any], label: Any) -> Any:
        """A tokenizer's mapping goes by keyword, and a decoder is fed the labels, as when the model has the loss."""
        if len(args) == 1 and isinstance(args[0], Mapping):
            args, kwargs = [], {**args[0], **kwargs}
        has_own = len(args) > 2 or any(kwargs.get(name) is not None for name in (*_DECODER_INPUTS, "labels"))
        if self._model is None or has_own or getattr(label, "ndim", 0) < 2:
            return args, kwargs
        if hasattr(self._model, "prepare_decoder_input_ids_from_labels") and takes(network, "decoder_input_ids"):
            return args, {**kwargs, "decoder_input_ids": self._model.prepare_decoder_input_ids_from_labels(label)}
        return args, {**kwargs, "labels": label} if takes(network, "labels") else kwargs

    def __call__(
        self, network: Any, loss_fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], label: Any
    ) -> tuple[Any, Any]:
        args, kwargs = self.inputs(network, args, kwargs, label)
        output = network(*args, **kwargs)
        stock = loss_fn.func if isinstance(loss_fn, functools.partial) else loss_fn
        if not str(getattr(stock, "__module__", "")).startswith("torch.") or (logits := logits_of(output)) is output:
            return loss_fn(output, label), output
        name = getattr(stock, "__name__", type(stock).__name__)
        if name in _CLASSES_SECOND and logits.ndim == 3:
            if self._is_causal:
                raise InvalidValueError(
                    f"{name} would score a causal language model on the token that it has just read. Leave loss_fn "
                    "out, so that the model shifts the labels; or pass a function that takes output.logits[:, :-1] "
                    "and label[:, 1:]."
                )
            logits, label = logits.flatten(0, 1), label.flatten(0, 1)
        elif name not in _CLASSES_SECOND and tuple(logits.shape) == (*getattr(label, "shape", ()), 1):
            logits = logits[..., 0]  # A regression's head. As in the model's own loss, (n, 1) must not broadcast.
        return loss_fn(logits, label), output


def takes(network: Any, keyword: str) -> bool:
    parameters = _parameters(network)
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _parameters(network: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(network, "forward", network)).parameters


def _is_pretrained(kind: type) -> bool:
    return any(base.__module__ == "transformers.modeling_utils" for base in kind.__mro__)
