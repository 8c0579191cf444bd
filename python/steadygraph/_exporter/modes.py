"""PyTorch's functions whose arguments tell training mode from eval mode."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.nn import functional

Arguments: TypeAlias = dict[str, Any]
Function: TypeAlias = Callable[..., Any]


class ModeSignature(NamedTuple):
    """The parameters of a function such as `dropout`, and which of them set its mode."""

    parameters: Sequence[str]
    flag: str | None
    probability: str | None

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
        return dict(zip(self.parameters, args, strict=False)) | dict(kwargs)

    def setting(self, arguments: Arguments) -> float:
        """The probability of a dropout, or 1 for a batch norm that takes the batch's statistics."""
        if self.flag and not arguments[self.flag]:
            return 0.0
        return float(arguments.get(self.probability, 0.0)) if self.probability else 1.0

    def in_eval_mode(self, arguments: Arguments) -> Arguments:
        return arguments | ({self.flag: False} if self.flag else {str(self.probability): 0.0})


def written_in_python(function: Function, probability: str | None) -> ModeSignature:
    return ModeSignature(list(inspect.signature(function).parameters), "training", probability)


DROPOUTS: dict[Function, int | None] = {
    functional.dropout: None,
    functional.dropout1d: 1,
    functional.dropout2d: 2,
    functional.dropout3d: 3,
}
"""Maps each dropout to the number of last axes that share one draw."""
RECURRENT: dict[Function, str] = {
    torch.lstm: "LSTM",
    torch.gru: "GRU",
    torch.rnn_tanh: "Tanh",
    torch.rnn_relu: "Relu",
}
ATTENTION = "query key value attn_mask dropout_p is_causal"
LAYERS = "input hx params has_biases num_layers dropout train bidirectional batch_first"

MODE_SIGNATURES: dict[Function, ModeSignature] = {
    **{dropout: written_in_python(dropout, "p") for dropout in DROPOUTS},
    **dict.fromkeys(RECURRENT, ModeSignature(LAYERS.split(), "train", "dropout")),
    functional.batch_norm: written_in_python(functional.batch_norm, None),
    functional.multi_head_attention_forward: written_in_python(
        functional.multi_head_attention_forward, "dropout_p"
    ),
    functional.scaled_dot_product_attention: ModeSignature(ATTENTION.split(), None, "dropout_p"),
}


def mode_signature(function: Function, args: Sequence[object]) -> ModeSignature | None:
    """How the call's mode is set, if it has one."""
    if function is functional.batch_norm and args[1] is None:
        return None
    is_packed = function in RECURRENT and not isinstance(args[3], bool)
    return None if is_packed else MODE_SIGNATURES.get(function)


def name_of(function: Function) -> str:
    """Reading a tensor's attribute is a call too, and goes by the attribute's name."""
    name = getattr(function, "__name__", "")
    return (
        getattr(getattr(function, "__self__", None), "__name__", name)
        if name == "__get__"
        else name
    )
