"""What a codebook's clusters hold."""

from dataclasses import dataclass

import numpy as np

from bvblend.codebook import Codebook


@dataclass(frozen=True)
class Cluster:
    id: int
    size: int
    examples: list[str]  # distinct prompts, the nearest to the centroid first


def describe_clusters(codebook: Codebook, examples: int = 3) -> list[Cluster]:
    sizes = np.bincount(codebook.assignments, minlength=codebook.num_clusters)
    order = np.lexsort((codebook.distances, codebook.assignments))
    clusters = []
    for number, members in enumerate(np.split(order, sizes.cumsum()[:-1])):
        nearest = list(dict.fromkeys(codebook.prompts[member] for member in members))
        clusters.append(Cluster(number, len(members), nearest[:examples]))
    return clusters
