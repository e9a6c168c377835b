"""Results, on standard output."""

import json
from typing import TYPE_CHECKING, Any

from bvblend.errors import brief
from bvblend.terminal import printable

if TYPE_CHECKING:
    from bvblend.audit import Cluster
    from bvblend.evaluation import Evaluation


def show(as_json: bool, fields: dict[str, Any], text: str) -> None:
    print(json.dumps(fields) if as_json else printable(text))


def clusters_text(clusters: "list[Cluster]") -> str:
    total = sum(cluster.size for cluster in clusters)
    lines = []
    for cluster in clusters:
        lines.append(f"Cluster {cluster.id}: {cluster.size:,} prompts ({cluster.size / total:.0%})")
        lines += [f"  {brief(example, 116)}" for example in cluster.examples]
    return "\n".join(lines)


def evaluation_text(evaluation: "Evaluation") -> str:
    parts = evaluation.datasets | ({"overall": evaluation.overall} if len(evaluation.datasets) > 1 else {})
    samples = evaluation.overall.samples
    ks = [k for k in evaluation.overall.pass_at if k > 1]
    accuracy = "accuracy" if samples == 1 else f"mean of {samples}"
    rows = [["data", "problems", accuracy, "95% interval", *(f"pass@{k}" for k in ks), "reward", "cut off"]]
    for name, part in parts.items():
        figures = [
            f"{part.accuracy:.3f}",
            "{:.3f} to {:.3f}".format(*part.interval),
            *(f"{part.pass_at[k]:.3f}" for k in ks),
        ]
        rows.append([name, f"{part.problems:,}", *figures, f"{part.reward_mean:.3f}", f"{part.truncated_share:.0%}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
