"""Prompts and completions as one sequence without padding, and attention over it.

The sequence is a tree of segments: the opening that all prompts share, the rest of each prompt, and each completion.
A segment attends to its ancestors and, causally, to itself. Attention tensors are `[1, heads, tokens, head size]`.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from bvblend.engine.base import Row
from bvblend.records import Tokens

_QUERY_BLOCK = 512


def shared_opening(prompts: Iterable[Tokens]) -> Tokens:
    ordered = sorted(prompts) or [()]  # what the first and the last have in common, all have
    pairs = zip(ordered[0], ordered[-1], strict=False)
    return tuple(token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


class Packing:
    def __init__(self, rows: Sequence[Row]) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.spans: list[range] = []  # each segment's place in the sequence
        self.paths: list[list[int]] = []  # each segment's ancestors, and then itself
        self.prompt_places: list[list[int]] = []  # for each run of rows with one prompt, where its tokens lie
        self.predictors: list[int] = []  # for each completion token, the place whose output predicts it

        opening = shared_opening(row.prompt for row in rows)
        root = self._add(opening, [])
        for prompt, group in groupby(rows, key=lambda row: row.prompt):
            path = self._add(prompt[len(opening) :], root)
            self.prompt_places.append([place for segment in path for place in self.spans[segment]])
            for row in group:
                start = len(self.tokens)
                self._add(row.completion[:-1], path)  # the last token predicts nothing
                self.predictors += [self.prompt_places[-1][-1], *range(start, len(self.tokens))]

    def _add(self, tokens: Tokens, ancestors: list[int]) -> list[int]:
        if not tokens:
            return ancestors
        position = sum(len(self.spans[segment]) for segment in ancestors)
        self.paths.append([*ancestors, len(self.spans)])
        self.spans.append(range(len(self.tokens), len(self.tokens) + len(tokens)))
        self.tokens += tokens
        self.positions += range(position, position + len(tokens))
        return self.paths[-1]

    def attend(self, _: nn.Module, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Returns `[1, tokens, heads, head size]`."""
        if q.is_cuda and (window or q.dtype == torch.float32):  # only the flash kernel takes grouped heads
            k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
        sizes = [len(span) for span in self.spans]
        queries, keys, values = (x.split(sizes, dim=2) for x in (q, k, v))
        outputs = []
        for own, path in zip(queries, self.paths, strict=True):
            visible_keys, visible_values = (torch.cat([x[segment] for segment in path], dim=2) for x in (keys, values))
            outputs += [x.transpose(1, 2) for x in _attend_causally(own, visible_keys, visible_values, scale, window)]
        return torch.cat(outputs, dim=1)


def _attend_causally(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> list[Tensor]:
    """Attention for queries that belong to the last of the keys, in blocks, in memory linear in the tokens."""
    queries, keys = q.size(2), k.size(2)
    window = min(window or keys, keys)
    if window == keys and (q.is_cuda or queries == keys):
        bias = causal_lower_right(queries, keys)
        return [scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=q.size(1) != k.size(1))]

    outputs, end = [], keys - queries
    for block in q.split(_QUERY_BLOCK, dim=2):
        size = block.size(2)
        start, end = max(0, end + 1 - window), end + size
        # With the queries reversed, the mask depends only on row + column, so it is a view of one vector.
        line = q.new_full((size + end - start,), -math.inf)
        line[max(0, end - start - window) : end - start] = 0
        mask = line.as_strided((1, 1, size, end - start), (0, 0, 1, 1))
        seen_keys, seen_values = (x if (start, end) == (0, keys) else x[:, :, start:end] for x in (k, v))
        output = scaled_dot_product_attention(
            block.flip(2), seen_keys, seen_values, mask, scale=scale, enable_gqa=q.size(1) != k.size(1)
        )
        outputs.append(output.flip(2))
    return outputs
