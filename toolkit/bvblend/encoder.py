"""Prompts to vectors, by a frozen sentence-transformers model, and the file that holds them."""

import gc
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from bvblend import storage
from bvblend.errors import UserError
from bvblend.hub import absolute, loading
from bvblend.records import Floats
from bvblend.terminal import progress

_BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}  # on a CPU, what stays in the cache
_SORTED_TOGETHER = 8192  # prompts; more would remove little more padding, and their tokens take memory


@dataclass(frozen=True)
class Encoder:
    """Names a model. The model itself is in memory only during `embed`."""

    name: str
    revision: str | None = None  # the Hub's commit, so that a later upload cannot move the clusters

    @classmethod
    def pinned(cls, name: str) -> "Encoder":
        from transformers.utils import cached_file

        if Path(name).expanduser().exists():
            return cls(absolute(name))
        name = name if "/" in name else f"sentence-transformers/{name}"
        with loading("encoder", name):
            file = cached_file(name, "modules.json", _raise_exceptions_for_missing_entries=False)
            return cls(name, Path(file or cached_file(name, "config.json")).parent.name)

    def embed(self, texts: Sequence[str]) -> Floats:
        """`[texts, dimensions]` in fp32. Equal texts are embedded once."""
        import torch

        vectors = self._embed(texts)
        gc.collect()
        torch.cuda.empty_cache()
        return vectors

    def _embed(self, texts: Sequence[str]) -> Floats:
        import torch
        from sentence_transformers import SentenceTransformer

        from bvblend.products import linear_forwards, swapped

        with loading("encoder", self.name):
            device = "cuda" if torch.cuda.is_available() else "cpu"
            model = SentenceTransformer(self.name, revision=self.revision, device=device)
        first: dict[str, int] = {}
        originals = np.array([first.setdefault(text, index) for index, text in enumerate(texts)])
        vectors = np.empty((len(texts), len(model.encode("."))), dtype=np.float32)
        with swapped(linear_forwards(model)), progress("Embedding", len(first)) as advance:
            for batch in _batches(model, list(first), _BATCH_TOKENS[device]):
                vectors[[first[text] for text in batch]] = model.encode(
                    batch, batch_size=len(batch), show_progress_bar=False
                )
                advance(len(batch))
        repeats = np.flatnonzero(originals != np.arange(len(texts)))
        vectors[repeats] = vectors[originals[repeats]]
        return vectors


def _batches(model: Any, texts: list[str], budget: int) -> Iterator[list[str]]:
    """Texts of nearly equal token counts. sentence-transformers sorts by characters, which leaves much padding."""
    for start in range(0, len(texts), _SORTED_TOGETHER):
        part = texts[start : start + _SORTED_TOGETHER]
        if callable(model.tokenizer):
            lengths = [
                len(ids) for ids in model.tokenizer(part, truncation=True, max_length=model.max_seq_length).input_ids
            ]
        else:  # static embeddings, which pad nothing
            lengths = [1] * len(part)
        batch: list[str] = []
        for length, text in sorted(zip(lengths, part, strict=True)):
            if batch and (len(batch) + 1) * length > budget:
                yield batch
                batch = []
            batch.append(text)
        yield batch


@dataclass(frozen=True)
class Embeddings:
    vectors: Floats  # [prompts, dimensions]
    encoder: Encoder
    corpus_hash: str

    @classmethod
    def of(cls, texts: Sequence[str], encoder: str) -> "Embeddings":
        pinned = Encoder.pinned(encoder)
        return cls(pinned.embed(texts), pinned, storage.fingerprint(texts))

    def save(self, path: Path) -> None:
        storage.require_vacant(path)
        about = {
            "format_version": storage.FORMAT_VERSION,
            "encoder": asdict(self.encoder),
            "corpus_hash": self.corpus_hash,
        }
        with storage.staged(path) as stage:
            save_file({"embeddings": self.vectors}, stage, metadata={"bvblend": json.dumps(about)})

    @classmethod
    def load(cls, path: Path) -> "Embeddings":
        if not path.is_file():
            raise UserError(f"There is no file {path}. Make it with `bvblend embed DATA --out {path}`.")
        with storage.reading(path, "Make it again with `bvblend embed`."), safe_open(path, "numpy") as file:
            about = storage.parse_manifest(file.metadata()["bvblend"], path)
            return cls(file.get_tensor("embeddings"), Encoder(**about["encoder"]), about["corpus_hash"])
