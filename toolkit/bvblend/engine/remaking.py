"""Activations that the backward pass makes again instead of keeping, where that costs little for the memory."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

Maker = Callable[[], Tensor]


def remade(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`. Inside `remaking`, the graph keeps the way to the result in place of the result."""
    output = function(*inputs)
    if output.requires_grad and output._base is None:
        makers, device = [_maker(x) for x in inputs], output.device.type
        autocast = partial(torch.autocast, device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

        def again() -> Tensor:
            with autocast():
                return function(*(make() for make in makers))

        vars(output)["maker"] = partial(made_lately, again)
    return output


def remaking() -> saved_tensors_hooks:
    return saved_tensors_hooks(_maker, torch.no_grad()(lambda make: make()))


@lru_cache(maxsize=5)  # the steps of an MLP, so that its backward pass makes each once
def made_lately(make: Maker) -> Tensor:
    return make()


def _maker(tensor: Tensor) -> Maker:
    make = vars(tensor if tensor._base is None else tensor._base).get("maker")
    if make is None:
        return tensor.detach().detach  # the first leaves the graph, so that the graph does not hold itself
    return partial(_view, make, tensor.size(), tensor.stride(), tensor.storage_offset())


def _view(make: Maker, size: torch.Size, stride: tuple[int, ...], offset: int | torch.SymInt) -> Tensor:
    return make().as_strided(size, stride, offset)
