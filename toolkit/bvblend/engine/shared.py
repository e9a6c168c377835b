"""The shared-prompt path: each prompt is computed once for its whole group, in sampling and in training.

The model's own modules run as they are. Only attention is ours, through transformers' `AttentionInterface`.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from bvblend.engine.base import Engine, Row
from bvblend.engine.budget import PROMPT_COPY_COST
from bvblend.engine.cache import Prefill, SharedCache
from bvblend.engine.drawing import Tape
from bvblend.engine.layers import Forwards, sampling_forwards, training_forwards
from bvblend.engine.packing import Packing, shared_opening
from bvblend.products import swapped
from bvblend.records import Tokens

_ATTENTION = "bvblend_shared"
# Reading tokens back makes the host wait for a GPU, so there a stopped row may draw a few more, which are dropped.
_READ_BACK_EVERY = {"cpu": 1, "cuda": 16}

Layout = Packing | Prefill | SharedCache


def _attention(
    layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    for feature in ("softcap", "s_aux", "position_bias"):
        if options.get(feature) is not None:
            raise NotImplementedError(f"its attention uses {feature}")
    q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, rotary embeddings return fp32
    return layout.attend(layer, q, k, v, options.get("scaling"), options.get("sliding_window")), None


AttentionInterface.register(_ATTENTION, _attention)


class SharedEngine(Engine):
    name = "shared-prompt"

    def _sampling(self) -> AbstractContextManager[None]:
        return self._running(sampling_forwards(self.model, self.dtype))

    def _training(self) -> AbstractContextManager[None]:
        return self._running(training_forwards(self.model))

    @contextmanager
    def _running(self, forwards: Forwards) -> Iterator[None]:
        config = self.model.config.get_text_config()
        stock, config._attn_implementation = config._attn_implementation, _ATTENTION
        try:
            with swapped(forwards):
                yield
        finally:
            config._attn_implementation = stock

    def _cached_tokens(self, prompts: int, rows: int, prompt_length: int, new_tokens: int) -> float:
        return prompts * prompt_length + rows * new_tokens

    def _sample_wave(self, prompts: list[Tokens], tape: Tape) -> None:
        numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
        limit = tape.sampling.max_new_tokens
        cache = SharedCache([len(prompt) for prompt in numbers], [numbers[p] for p in prompts], limit, self.device)
        rows, row_index = list(range(len(prompts))), torch.arange(len(prompts), device=self.device)
        tokens = tape.draw(self._head(self._prefill(list(numbers), cache))[cache.owner], row_index)

        while tape.length < limit:
            if tape.length % _READ_BACK_EVERY[self.device.type] == 0:
                tape.read_back()
                going = [not tape.stopped[row] for row in rows]
                if not any(going):
                    break
                if not all(going):
                    order = cache.keep(going)
                    rows, row_index, tokens = [rows[row] for row in order], row_index[order], tokens[order]
            states = self._body(tokens[:, None], cache.positions()[:, None], cache)
            cache.advance()
            tokens = tape.draw(self._head(states[:, 0]), row_index)

    def _prefill(self, prompts: list[Tokens], cache: SharedCache) -> Tensor:
        """Put the prompts into the cache, and return the state that predicts each one's first token."""
        states: list[Tensor] = []
        for batch in self._micro_batches([Row(prompt, ()) for prompt in prompts]):
            packing = Packing(batch)
            states.append(self._packed_states(packing, cache.store_prompts(sum(map(len, states)), packing)))
        return torch.cat(states)

    def _micro_batches(self, rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
        """Groups stay whole where they fit, since each part of a divided group computes the prompt again."""
        opening = len(shared_opening(row.prompt for row in rows))
        # A budget smaller than the opening itself must not make every row compute it again.
        room = max(self.budget.micro_batch_tokens - opening, self.budget.micro_batch_tokens // 2)
        batch: list[Row] = []
        used = 0.0
        for prompt, members in groupby(rows, key=lambda row: row.prompt):
            costs = [(row, len(row.completion) + PROMPT_COPY_COST * len(prompt)) for row in members]
            rest = len(prompt) - opening
            if batch and used + rest + sum(cost for _, cost in costs) > room:
                yield batch
                batch, used = [], 0
            used += rest
            for row, cost in costs:
                if batch and used + cost > room:
                    yield batch
                    batch, used = [], rest
                batch.append(row)
                used += cost
        if batch:
            yield batch

    def _states(self, rows: Sequence[Row]) -> Tensor:
        packing = Packing(rows)
        return self._packed_states(packing, packing)

    def _packed_states(self, packing: Packing, layout: Layout) -> Tensor:
        tokens, positions = torch.tensor([[packing.tokens], [packing.positions]], device=self.device)
        return self._body(tokens, positions, layout)[0, packing.predictors]

    def _body(self, tokens: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        output = self.model.base_model(input_ids=tokens, position_ids=positions, use_cache=False, layout=layout)
        return output.last_hidden_state

    def _head(self, states: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(states)
        cap = getattr(self.model.config.get_text_config(), "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits
