import json

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from bvblend import Codebook, UserError, load_problems
from bvblend.audit import describe_clusters
from bvblend.codebook import nearest
from bvblend.config import EncoderSettings
from bvblend.encoder import Embeddings, Encoder
from bvblend.storage import fingerprint


def planted(vectors, prompts=None, **settings):
    prompts = prompts or [f"prompt {number}" for number in range(len(vectors))]
    embeddings = Embeddings(np.array(vectors, dtype=np.float32), Encoder("never/loaded"), fingerprint(prompts))
    return Codebook.build(prompts, embeddings=embeddings, **settings)


def test_embeddings_equal_those_of_sentence_transformers():
    texts = ["What is 2 + 2?", "A long one. " * 200, "Zürich", "What is 2 + 2?", *(f"{n} " * n for n in range(1, 40))]
    name = EncoderSettings().encoder
    embeddings = Embeddings.of(texts, name)
    np.testing.assert_allclose(embeddings.vectors, SentenceTransformer(name).encode(texts), atol=2e-6)
    assert len(embeddings.encoder.revision) == 40


def test_clusters_find_the_families_and_new_prompts_join_them(tmp_path):
    seen, new = (load_problems(f"builtin:arithmetic@{split}") for split in ("train", "test"))
    Codebook.build([problem.text for problem in seen], clusters=6).save(tmp_path / "codebook")
    codebook = Codebook.load(tmp_path / "codebook")
    families = {cluster: p.columns["family"] for p, cluster in zip(seen, codebook.assignments, strict=True)}
    assigned = codebook.assign([problem.text for problem in new])
    assert np.mean([families[x] == p.columns["family"] for p, x in zip(new, assigned, strict=True)]) > 0.9


@pytest.mark.parametrize("seed", range(5))
def test_nearest_is_by_squared_euclidean_distance(seed):
    generator = np.random.default_rng(seed)
    vectors, centroids = generator.normal(size=(50, 6)), generator.normal(size=(7, 6)) * generator.random((7, 1)) * 3
    table = np.square(vectors[:, None] - centroids).sum(2)
    assignments, distances = nearest(vectors, centroids)
    np.testing.assert_array_equal(assignments, table.argmin(1))
    np.testing.assert_allclose(distances, table.min(1), rtol=1e-6)


def test_fewer_distinct_prompts_than_k_give_fewer_clusters_and_say_so(capsys):
    codebook = planted([[0, 1], [1, 0], [0, 1]], ["a", "b", "a"], clusters=16)
    assert sorted(cluster.size for cluster in describe_clusters(codebook)) == [1, 2]
    assert "2 clusters and not 16" in capsys.readouterr().err


def test_no_cluster_is_left_empty():
    codebook = planted([[0, 1]] * 20 + [[1, 0]] * 20, clusters=8)
    assert np.bincount(codebook.assignments).tolist() == [20, 20]
    assert codebook.num_clusters == 2


def test_the_same_seed_gives_the_same_codebook_and_it_opens_whole(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(300, 5))
    planted(vectors, seed=3).save(tmp_path / "codebook")
    loaded, again, other = Codebook.load(tmp_path / "codebook"), planted(vectors, seed=3), planted(vectors, seed=4)
    assert loaded.num_clusters == 16
    np.testing.assert_array_equal(loaded.centroids, again.centroids)
    assert not np.array_equal(loaded.centroids, other.centroids)
    assert (loaded.prompts, loaded.corpus, loaded.kmeans) == (again.prompts, again.corpus, again.kmeans)
    # The encoder does not exist, so this shows that known prompts are not embedded again.
    np.testing.assert_array_equal(loaded.assign(loaded.prompts[::-1]), again.assignments[::-1])


def test_examples_are_the_nearest_distinct_prompts():
    codebook = planted([[0], [4], [4], [5], [10]], ["far", "near", "near", "nearest", "farthest"], clusters=1)
    assert describe_clusters(codebook)[0].examples == ["nearest", "near", "far"]


def test_embeddings_of_another_corpus_are_refused():
    with pytest.raises(UserError, match="other prompts"):
        Codebook.build(["a"], embeddings=Embeddings(np.ones((1, 2)), Encoder("x"), fingerprint(["b"])))


def test_a_codebook_is_never_overwritten_and_damage_or_a_newer_format_is_named(tmp_path):
    codebook = planted([[0], [1]])
    codebook.save(tmp_path)
    with pytest.raises(UserError, match="already exists"):
        codebook.save(tmp_path)
    (tmp_path / "prompts.jsonl").write_text('"other"\n"prompts"\n')
    with pytest.raises(UserError, match=r"damaged.*prompts\.jsonl"):
        Codebook.load(tmp_path)
    (tmp_path / "codebook.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="Upgrade bvblend"):
        Codebook.load(tmp_path)
