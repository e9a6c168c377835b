"""The keys and values of a wave: one copy of each prompt's, and each row's own.

A decoding query attends to the two separately, in fused kernels, and the results are joined by their log-sum-exps.
Rows see their own tokens in whole blocks, under a mask. So shapes change seldom, and a GPU can replay a step.
"""

from itertools import chain

import torch
from torch import Tensor, nn

from bvblend.engine.packing import Packing

_HIDDEN = -1e30  # finite, so that a prompt wholly outside a sliding window gets a share of 0 and not NaN
_ALIGNMENT = 16  # CUDA's kernel needs the rows of a mask aligned
_BLOCK = {"cpu": _ALIGNMENT, "cuda": 8 * _ALIGNMENT}


class SharedCache:
    def __init__(self, prompt_lengths: list[int], owners: list[int], capacity: int, device: torch.device) -> None:
        """`owners` gives each row's prompt, and `capacity` the most tokens that a row adds."""
        self.device, self.block = device, _BLOCK[device.type]
        self.width, self.capacity = (size + -size % _ALIGNMENT for size in (max(prompt_lengths), capacity))
        self.prompt_lengths = torch.tensor(prompt_lengths, device=device)
        self.prompts: dict[nn.Module, Tensor] = {}  # [key or value, prompts, key heads, width, head size]
        self.own: dict[nn.Module, list[Tensor]] = {}  # [key or value, rows, key heads, capacity, head size]
        self.length = 0  # a row's own tokens before the one being decoded
        self.at = torch.zeros(1, dtype=torch.long, device=device)  # the same, for a replayed step to read
        self.end = 0  # of the last block that is open
        self.masks: dict[int | None, tuple[Tensor, Tensor]] = {}
        self._seat(owners)

    def _seat(self, owners: list[int]) -> None:
        """Give each row a seat at its prompt, so that a group's queries meet the prompt's keys in one product."""
        tables: list[list[int]] = [[] for _ in range(len(self.prompt_lengths))]
        seats = []
        for row, owner in enumerate(owners):
            seats.append(len(tables[owner]))
            tables[owner].append(row)
        self.owners, count = owners, max(seats) + 1
        self.owner, self.seat = torch.tensor([owners, seats], device=self.device)
        self.sitters = torch.tensor([rows + [0] * (count - len(rows)) for rows in tables], device=self.device)

    def store_prompts(self, first: int, packing: Packing, paths: list[list[int]]) -> None:
        """Take the keys and values of the prompts from `first` on, out of a packing that has been run."""
        places = [packing.places(path) for path in paths]
        index = torch.tensor([x + [0] * (self.width - len(x)) for x in places], device=self.device)
        for layer, (k, v) in packing.kept.items():
            if layer not in self.prompts:
                self.prompts[layer] = k.new_empty(2, len(self.prompt_lengths), k.size(1), self.width, k.size(3))
                self.own[layer] = [x.new_empty(len(self.owners), x.size(1), self.capacity, x.size(3)) for x in (k, v)]
            self.prompts[layer][:, first : first + len(paths)] = torch.cat([k, v])[:, :, index].transpose(1, 2)

    def make_room(self) -> bool:
        """Open another block if the last is full, and say whether it was."""
        if full := self.length == self.end:
            self.end = min(self.end + self.block, self.capacity)
            for own in chain(*self.own.values()):
                own[: len(self.owners), :, self.length : self.end] = 0  # no mask hides a NaN
        return full

    def begin_step(self) -> Tensor:
        """The positions of the tokens to decode."""
        self.masks = {}
        return self.prompt_lengths[self.owner] + self.at

    def advance(self) -> None:
        self.length += 1
        self.at += 1

    def keep(self, going: list[bool]) -> list[int]:
        """Drop the rows that have stopped. The last rows fill the gaps; returns where each row was before."""
        count = sum(going)
        gaps = [row for row in range(count) if not going[row]]
        movers = [row for row in range(count, len(going)) if going[row]]
        order = list(range(count))
        for gap, mover in zip(gaps, movers, strict=True):
            order[gap] = mover
        if gaps:
            to, away = torch.tensor([gaps, movers], device=self.device)
            for own in chain(*self.own.values()):
                own[to, :, : self.length] = own[away, :, : self.length]

        owners = [self.owners[row] for row in order]
        live = sorted(set(owners))
        if len(live) <= 0.75 * len(self.prompt_lengths):  # often enough to save work, and seldom enough to copy little
            index = torch.tensor(live, device=self.device)
            self.prompt_lengths = self.prompt_lengths[index]
            for layer, held in self.prompts.items():
                self.prompts[layer] = held[:, index]
            renumbered = {owner: number for number, owner in enumerate(live)}
            owners = [renumbered[owner] for owner in owners]
        self._seat(owners)
        return order

    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """From `[rows, heads, 1, head size]` to `[rows, 1, heads, head size]`."""
        rows, key_heads, _, size = k.shape
        q = q.reshape(rows, key_heads, -1, size)  # the heads that share a key head stand as its queries
        prompt_mask, own_mask = self._masks(window, q.dtype)
        keys, values = (x[:rows] for x in self.own[layer])
        keys.index_copy_(2, self.at, k)
        values.index_copy_(2, self.at, v)
        seen = slice(self.end - own_mask.size(3), self.end)
        own, own_mass = _attend(q, keys[:, :, seen], values[:, :, seen], own_mask, scale)

        keys, values = self.prompts[layer]
        results = _attend(q[self.sitters].transpose(1, 2).flatten(2, 3), keys, values, prompt_mask, scale)
        prompt, prompt_mass = (x.unflatten(2, (-1, q.size(2)))[self.owner, :, self.seat] for x in results)

        share = torch.sigmoid(own_mass - prompt_mass).to(q.dtype)[..., None]
        return torch.lerp(prompt, own, share).reshape(rows, 1, -1, size)

    def _masks(self, window: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if window not in self.masks:
            start = max(0, self.end - self.block - window) // _ALIGNMENT * _ALIGNMENT if window else 0
            # Places count from a row's first token of its own, so a prompt's are negative.
            prompt = torch.arange(self.width, device=self.device) - self.prompt_lengths[:, None]
            own = torch.arange(start, self.end, device=self.device)[None]
            hidden = [prompt >= 0, own > self.at]
            if window:
                hidden = [x | (places <= self.at - window) for x, places in zip(hidden, (prompt, own), strict=True)]
            prompt_mask, own_mask = ((x * _HIDDEN).to(dtype)[:, None, None] for x in hidden)
            self.masks[window] = prompt_mask, own_mask
        return self.masks[window]


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """Attention and its log-sum-exp, from the kernels behind `scaled_dot_product_attention`, which drops the latter."""
    if q.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(q, k, v, attn_mask=mask, scale=scale)
    mask = mask.expand(*q.shape[:3], -1)
    output, mass, *_ = torch.ops.aten._scaled_dot_product_efficient_attention.default(q, k, v, mask, True, scale=scale)
    return output, mass[:, :, : q.size(2)]  # it is padded to a multiple of 32 queries
