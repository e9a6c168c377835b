"""What the TRL and verl integrations share: assigning clusters, and saving the history in their checkpoints."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from bvblend import storage
from bvblend.codebook.codebook import Codebook
from bvblend.config import BVBlendSettings
from bvblend.errors import UserError
from bvblend.estimators.bvblend import BVBlend
from bvblend.problems.cells import messages_of, task_text, text_of
from bvblend.records import Floats

STATE_FILE = "bvblend.json"


def require_hooks(package: str, tested: str, host: type, hooks: Iterable[str]) -> None:
    """The hooks are private methods. Without them, or with others of the same name, training would be plain GRPO."""
    advice = f'Install the tested release: `pip install "{package}=={tested}.*"`.'
    if missing := [hook for hook in hooks if not hasattr(host, hook)]:
        raise UserError(f"{package}'s {host.__name__} has no {missing[0]}, which BV-Blend needs. {advice}")
    if not version(package).startswith(f"{tested}."):
        raise UserError(f"BV-Blend has not been tested inside {package} {version(package)}. {advice}")


class HostedEstimator:
    def __init__(self, codebook: Codebook | str | Path, **settings: Any) -> None:
        self.codebook = codebook if isinstance(codebook, Codebook) else Codebook.load(codebook)
        self.estimator = BVBlend(self.codebook.num_clusters, **settings)
        self.known: dict[str, int] = {}

    def clusters(self, prompts: Iterable[Any]) -> list[int]:
        """The cluster of each text or conversation. Give all prompts once at the start: new ones load the encoder."""
        texts = [_text(prompt) for prompt in prompts]
        if new := [text for text in dict.fromkeys(texts) if text not in self.known]:
            assign = self.codebook.assign if self.known else self.codebook.assign_for_training
            self.known.update(zip(new, assign(new).tolist(), strict=True))
        return [self.known[text] for text in texts]

    def advantages(self, rewards: Floats, clusters: list[int], training: bool) -> tuple[Floats, dict[str, float]]:
        """`[prompts, group]` advantages and their metrics.

        Nothing reads the history before the next batch, so a training batch goes into it at once.
        """
        estimate = self.estimator.checked_estimate(rewards, clusters)
        if training:
            self.estimator.update(rewards, clusters)
        return estimate.advantages, {f"bvblend/{name}": x for name, x in estimate.metrics(np.asarray(rewards)).items()}

    def save(self, checkpoint: Path, history: dict[str, Any]) -> None:
        with storage.staged(checkpoint / STATE_FILE) as stage:
            storage.write_manifest(stage, {"identity": self._identity(), "history": history})

    def load(self, checkpoint: Path) -> None:
        file = checkpoint / STATE_FILE
        if not file.is_file():
            raise UserError(
                f"{checkpoint} holds no BV-Blend history, so resuming it would be another algorithm. "
                "Resume an earlier checkpoint, or start a new run from its weights."
            )
        with storage.reading(file, "Resume an earlier checkpoint."):
            state = storage.parse_manifest(file.read_text(encoding="utf-8"), file)
            self.estimator.settings = self.estimator.settings.filled_from(state["identity"], BVBlendSettings)
            if changed := [name for name, value in self._identity().items() if state["identity"].get(name) != value]:
                raise UserError(f"{checkpoint} was trained with another {changed[0]}. Resume with the one in {file}.")
            self.estimator.load_state_dict(state["history"])

    def _identity(self) -> dict[str, Any]:
        return {"codebook": self.codebook.fingerprint, **self.estimator.settings.part(BVBlendSettings)}


def _text(prompt: Any) -> str:
    prompt = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    messages = messages_of(prompt, "The trainer's data", "prompt")
    return text_of(prompt, "The trainer's data", "prompt").strip() if messages is None else task_text(messages)
