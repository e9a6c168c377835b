"""The frozen k-means codebook that gives each prompt its cluster."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from bvblend import storage
from bvblend.config import ClusterSettings
from bvblend.encoder import Embeddings, Encoder
from bvblend.errors import UserError
from bvblend.records import Floats, Integers
from bvblend.terminal import say

_ITERATIONS = 25
_RESTARTS = 3
_POINTS_PER_CENTROID = 2048  # k-means is fitted on a sample of a corpus that has more
_PROMPTS_PER_AUTO_CLUSTER = 8
_DISTANCES_AT_ONCE = 2**22
_FILES = ("arrays.safetensors", "prompts.jsonl")


@dataclass(frozen=True, eq=False)
class Codebook:
    centroids: Floats  # [clusters, dimensions]
    prompts: Sequence[str]  # the corpus
    assignments: Integers  # [prompts]
    distances: Floats  # [prompts], squared, to the prompt's centroid
    encoder: Encoder
    corpus: dict[str, Any]  # names, size and hash
    kmeans: dict[str, Any]  # all that repeats the fit

    @property
    def num_clusters(self) -> int:
        return len(self.centroids)

    @classmethod
    def build(
        cls, prompts: Sequence[str], *, names: Sequence[str] = (), embeddings: Embeddings | None = None, **settings: Any
    ) -> "Codebook":
        """Fit a codebook to the texts of a corpus. The settings are those of `ClusterSettings`."""
        chosen = ClusterSettings(**settings)
        _require_texts(prompts)
        if not prompts:
            raise UserError("A codebook needs at least one prompt.")
        if embeddings and embeddings.corpus_hash != storage.fingerprint(prompts):
            raise UserError(
                "The embeddings are of other prompts. Give `embed` and `build-codebook` the same data and flags."
            )
        embeddings = embeddings or Embeddings.of(prompts, chosen.encoder)

        distinct = np.array(list({prompt: index for index, prompt in enumerate(prompts)}.values()))
        auto = max(1, min(chosen.prompts_per_step, len(distinct) // _PROMPTS_PER_AUTO_CLUSTER))
        wanted = auto if chosen.clusters == "auto" else chosen.clusters
        centroids, kmeans = _fit(embeddings.vectors, distinct, min(wanted, len(distinct)), chosen.seed)
        assignments, distances = nearest(embeddings.vectors, centroids)
        used, assignments = np.unique(assignments, return_inverse=True)  # empty clusters are dropped
        if len(used) < wanted:
            say(f"The {len(distinct):,} distinct prompts fill {len(used)} clusters and not {wanted}.")
        corpus = {"names": list(names), "size": len(prompts), "hash": embeddings.corpus_hash}
        kmeans["requested_clusters"] = wanted
        return cls(centroids[used], list(prompts), assignments, distances, embeddings.encoder, corpus, kmeans)

    def assign(self, prompts: Sequence[str]) -> Integers:
        """Each prompt's cluster. The encoder is loaded only if some prompt is not in the corpus."""
        _require_texts(prompts)
        asked = set(prompts)
        known = {text: cluster for text, cluster in zip(self.prompts, self.assignments, strict=True) if text in asked}
        if new := [text for text in dict.fromkeys(prompts) if text not in known]:
            known.update(zip(new, nearest(self.encoder.embed(new), self.centroids)[0], strict=True))
        return np.array([known[text] for text in prompts], dtype=np.int64)

    def save(self, folder: str | Path) -> None:
        storage.require_vacant(Path(folder))
        with storage.staged(Path(folder)) as stage:
            stage.mkdir()
            arrays = {"centroids": self.centroids, "assignments": self.assignments, "distances": self.distances}
            save_file(arrays, stage / "arrays.safetensors")
            storage.write_json_lines(stage / "prompts.jsonl", self.prompts)
            about = {"clusters": self.num_clusters, "encoder": asdict(self.encoder), "corpus": self.corpus}
            checksums = {name: storage.checksum(stage / name) for name in _FILES}
            storage.write_manifest(stage / "codebook.json", about | {"kmeans": self.kmeans, "checksums": checksums})

    @classmethod
    def load(cls, folder: str | Path) -> "Codebook":
        """Open a codebook's folder, or the codebook of a run."""
        folder = Path(folder).expanduser()
        if (folder / "run.json").is_file():
            folder /= "codebook"
        if not (folder / "codebook.json").is_file():
            raise UserError(f"{folder} is not a codebook. Make one with `bvblend build-codebook DATA --out DIR`.")
        with storage.reading(folder, "Restore it from a copy, or build it again."):
            about = storage.parse_manifest((folder / "codebook.json").read_text(encoding="utf-8"), folder)
            storage.verify(folder, about["checksums"])
            arrays = load_file(folder / "arrays.safetensors")
            with (folder / "prompts.jsonl").open(encoding="utf-8") as lines:
                prompts = [json.loads(line) for line in lines]
            encoder = Encoder(**about["encoder"])
            return cls(**arrays, prompts=prompts, encoder=encoder, corpus=about["corpus"], kmeans=about["kmeans"])


def nearest(vectors: Floats, centroids: Floats) -> tuple[Integers, Floats]:
    """Each vector's nearest centroid, and the squared Euclidean distance to it."""
    assignments, distances = np.empty(len(vectors), dtype=np.int64), np.empty(len(vectors), dtype=np.float32)
    exact = centroids.astype(np.float64)  # so that a near tie does not depend on which vectors come together
    norms, rows = np.square(exact).sum(1), max(1, _DISTANCES_AT_ONCE // max(centroids.shape))
    for start in range(0, len(vectors), rows):
        part = slice(start, start + rows)
        assignments[part] = (norms - 2 * (vectors[part] @ exact.T)).argmin(1)
        distances[part] = np.square(vectors[part] - centroids[assignments[part]]).sum(1)
    return assignments, distances


def _fit(vectors: Floats, distinct: Integers, clusters: int, seed: int) -> tuple[Floats, dict[str, Any]]:
    import faiss

    sample = np.random.default_rng(seed).permutation(distinct)[: clusters * _POINTS_PER_CENTROID]
    gpus = faiss.get_num_gpus()
    kmeans = faiss.Kmeans(
        vectors.shape[1],
        clusters,
        niter=_ITERATIONS,
        nredo=_RESTARTS,
        seed=seed,
        gpu=gpus > 0,
        min_points_per_centroid=1,
        max_points_per_centroid=_POINTS_PER_CENTROID,
    )
    kmeans.train(vectors[sample])
    implementation = f"faiss {faiss.__version__} on {'GPU' if gpus else 'CPU'}"
    about = {"implementation": implementation, "seed": seed, "iterations": _ITERATIONS, "restarts": _RESTARTS}
    return np.asarray(kmeans.centroids), about | {"fitted_prompts": len(sample)}


def _require_texts(prompts: Sequence[str]) -> None:
    if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompts):
        raise UserError("Give a list of texts, as in [problem.text for problem in problems].")
