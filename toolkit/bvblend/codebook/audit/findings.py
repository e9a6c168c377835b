"""The result of `inspect_clusters`."""

from dataclasses import asdict, dataclass, field
from typing import Any

from bvblend.codebook.audit.clusters import Cluster, Summary
from bvblend.codebook.audit.decision import Clustering
from bvblend.codebook.audit.prediction import Prediction
from bvblend.codebook.codebook import Codebook


@dataclass(frozen=True)
class Placement:
    """How the prompts of `--data` fall into the clusters."""

    prompts: int
    far: int  # farther from every centroid than 95% of the corpus is
    sizes: list[int]


@dataclass(frozen=True)
class Audit:
    codebook: Codebook
    summary: Summary
    clusters: list[Cluster]
    data: Placement | None = None
    clusterings: list[Clustering] = field(default_factory=list)  # given rewards: the codebook's own, then those tried
    best: Clustering | None = None
    decision: str | None = None
    rewards: dict[int, float] = field(default_factory=dict)  # each cluster's mean over its prompts that have one
    history: dict[int, dict[str, list[float]]] = field(default_factory=dict)  # as `logs.cluster_history` gives it

    @property
    def prediction(self) -> Prediction | None:
        return self.clusterings[0].prediction if self.clusterings else None

    def tables(self) -> list[list[list[str]]]:
        """That of the clusterings, and that of the best one's replays. Each has a header."""
        shares = [["clusters", "K", "variance explained", "95% interval", "with shuffled clusters"]]
        for x, found in ((x, x.prediction) for x in self.clusterings):
            if found.interval:
                figures = f"{found.explained:.3f}", _range(found.interval, ".3f"), f"{found.explained_shuffled:.3f}"
                shares.append([x.build_flags or "this codebook", str(x.clusters), *figures])
        replays = [["groups of", "flat", "rescued", "baseline's error", "GRPO's", "squared error saved"]]
        for y in self.best.replays if self.best else ():
            groups = f"{y.flat_share:.0%}", f"{y.rescued_share:.0%}"
            errors = f"{y.error:.3f}", f"{y.grpo_error:.3f}", f"{y.gain:.0%} ({_range(y.gain_interval, '.0%')})"
            replays.append([str(y.group_size), *groups, *errors])
        return [table for table in (shares, replays) if len(table) > 1]

    def as_dict(self) -> dict[str, Any]:
        clusters = [asdict(cluster) for cluster in self.clusters]
        for name, values in (("reward_mean", self.rewards), ("history", self.history)):
            for cluster in clusters if values else ():
                cluster[name] = values.get(cluster["id"])
        fields = asdict(self.summary) | {"clusters": clusters} | ({"data": asdict(self.data)} if self.data else {})
        if self.prediction:
            fields |= asdict(self.prediction) | {"clusterings": [asdict(x) for x in self.clusterings]}
            fields["decision"] = self.decision
        return fields


def _range(interval: tuple[float, float], form: str) -> str:
    return " to ".join(format(x, form) for x in interval)
