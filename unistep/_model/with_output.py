"""The functions that a `Model` trains. They change no Python state, so that a step can compile them."""

from __future__ import annotations

from typing import Any

from unistep._steps.with_loss import WithLoss

LABEL_KEYS = ("label", "labels")


def taken_apart(args: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """A batch as the network's arguments and the label. MindSpore cannot compile this, so `forward` repeats it."""
    if args:
        return args[:1] + args[2:], named, args[1] if len(args) > 1 else None
    label = next((named[key] for key in LABEL_KEYS if key in named), None)
    inputs = {key: value for key, value in named.items() if key not in LABEL_KEYS}
    return (tuple(inputs.values()), {}, label) if len(inputs) == 1 else ((), inputs, label)


class WithOutput(WithLoss):
    """Takes a batch as `(data, label, *more)` or as keywords. With `gives_output`, it gives `(loss, output)`."""

    def __init__(self, backbone: Any, loss_fn: Any, gives_output: bool) -> None:
        super().__init__(backbone, loss_fn)
        self._gives_output = gives_output

    def forward(self, *args: Any, **named: Any) -> Any:
        if self._adapter is not None:
            args, named, label = taken_apart(args, named)
            loss, output = self._adapter(self.backbone_network, self.loss_fn, args, named, label)
            return (loss, output) if self._gives_output else loss
        if args:
            output, label = self.backbone_network(args[0], *args[2:], **named), args[1]
        else:
            label = named["label"] if "label" in named else named["labels"]
            inputs = {key: value for key, value in named.items() if key not in LABEL_KEYS}
            output = self.backbone_network(*inputs.values()) if len(inputs) == 1 else self.backbone_network(**inputs)
        loss = self.loss_fn(output, label)
        return (loss, output) if self._gives_output else loss


class WithOutputAndGradients(WithOutput):
    """Without autodiff, `loss_fn` gives `(loss, grads)`, and a step takes `((loss, output), grads)`."""

    def forward(self, *args: Any, **named: Any) -> Any:
        result = super().forward(*args, **named)
        if self._gives_output and isinstance(result[0], tuple) and len(result[0]) == 2:
            (loss, grads), output = result
            return (loss, output), grads
        return result[0] if self._gives_output else result


class OwnLoss(WithLoss):
    """For a network that returns its loss, `(loss, output)`, or a mapping with "loss" and "logits"."""

    def __init__(self, backbone: Any, gives_output: bool) -> None:
        super().__init__(backbone, None)
        self._gives_output = gives_output

    def forward(self, *args: Any, **named: Any) -> Any:
        result = self.backbone_network(*args, **named)
        if isinstance(result, dict) and "loss" in result:
            output = result["logits"] if "logits" in result else result  # noqa: SIM401
            return (result["loss"], output) if self._gives_output else result["loss"]
        return result[0] if isinstance(result, tuple) and not self._gives_output else result


class OwnLossAndGradients(OwnLoss):
    def forward(self, *args: Any, **named: Any) -> Any:
        result = self.backbone_network(*args, **named)
        if isinstance(result, tuple) and isinstance(result[0], tuple) and not self._gives_output:
            return (result[0][0], *result[1:])
        return result
