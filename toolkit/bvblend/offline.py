"""The offline stages, from problem files to artifacts."""

from pathlib import Path

from bvblend import storage
from bvblend.codebook import Codebook
from bvblend.config import ClusterSettings, CodebookConfig, EmbedConfig
from bvblend.encoder import Embeddings
from bvblend.errors import UserError
from bvblend.hub import absolute
from bvblend.problems import read_prompts


def embed(config: EmbedConfig) -> Embeddings:
    storage.require_vacant(Path(config.out))
    _, prompts = read_prompts(config)
    embeddings = Embeddings.of(prompts, config.encoder)
    embeddings.save(Path(config.out))
    return embeddings


def build_codebook(config: CodebookConfig) -> Codebook:
    storage.require_vacant(Path(config.out))
    embeddings = Embeddings.load(Path(config.embeddings)) if config.embeddings else None
    asked = absolute(config.encoder), f"sentence-transformers/{config.encoder}"
    if embeddings and "encoder" in config.model_fields_set and embeddings.encoder.name not in asked:
        raise UserError(f"{config.embeddings} is from {embeddings.encoder.name}, not {config.encoder}. Drop one flag.")
    names, prompts = read_prompts(config)
    codebook = Codebook.build(prompts, names=names, embeddings=embeddings, **config.part(ClusterSettings))
    codebook.save(config.out)
    return codebook
