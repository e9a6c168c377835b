"""Faster forwards for a model's linear layers, with or without LoRA, for training and for sampling."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from bvblend.products import frozen_linear, linear, linear_forwards

Forwards = dict[nn.Module, Callable[..., Any]]


def training_forwards(model: nn.Module) -> Forwards:
    adapted: Forwards = {layer: partial(_adapted_linear, *parts) for layer, parts in _plain_lora(model).items()}
    return linear_forwards(model) | adapted


def sampling_forwards(model: nn.Module, dtype: torch.dtype) -> Forwards:
    """Forwards on a copy of the weights. It is made anew for each batch, so it cannot lag the policy."""
    forwards: Forwards = {}
    inside: set[nn.Module] = set()
    for layer, (base, down, up, scale) in _plain_lora(model).items():
        inside.update(layer.modules())
        if dtype == torch.float32:
            forwards[layer] = _frozen(torch.addmm(base.weight, up, down, alpha=scale), base.bias, dtype)
        else:  # merged into bf16, a small update would be rounded away
            frozen = _frozen(base.weight, base.bias, dtype)
            forwards[layer] = partial(_add_update, frozen, down.to(dtype), up.to(dtype), scale)
    for layer in model.modules():
        if type(layer) is nn.Linear and layer not in inside:
            forwards[layer] = _frozen(layer.weight, layer.bias, dtype)
    return forwards


def _plain_lora(model: Any) -> dict[nn.Module, tuple[nn.Linear, Tensor, Tensor, float]]:
    """The base layer, A, B and the scale of each ordinary LoRA layer. DoRA and other variants keep peft's forward."""
    found = {}
    for layer in model.modules():
        if type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear and not layer.lora_variant:
            (name,) = layer.active_adapters
            if not layer.lora_bias[name]:
                found[layer] = (
                    layer.base_layer,
                    layer.lora_A[name].weight,
                    layer.lora_B[name].weight,
                    layer.scaling[name],
                )
    return found


def _frozen(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return frozen_linear(weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype))


def _adapted_linear(base: nn.Linear, down: Tensor, up: Tensor, scale: float, x: Tensor) -> Tensor:
    return _add_update(partial(linear, weight=base.weight, bias=base.bias), down, up, scale, x)


def _add_update(base: Callable[[Tensor], Tensor], down: Tensor, up: Tensor, scale: float, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.size(-1))
    result = base(rows)
    result.addmm_(rows @ down.t(), up.t().to(result.dtype), alpha=scale)
    return result.unflatten(0, x.shape[:-1])
