"""Every setting, declared once. The command line's flags and the reference in the docs are made from these."""

import json
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from bvblend.errors import UserError, brief, suggestion, trl_pointer
from bvblend.storage import is_run

MAX_CLUSTERS = 65_536
MAX_GROUP_SIZE = 4_096
MAX_PROMPT_CHARACTERS = 1_000_000
FEWEST_RATED_PROMPTS = 50  # to learn difficulty from


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _listed(value: Any) -> Any:
    return [_text(item) for item in (value if isinstance(value, list | tuple) else [value])]


def _split(value: Any) -> Any:
    return [x for item in _listed(value) for x in (item.replace(",", " ").split() if isinstance(item, str) else [item])]


Name = Annotated[str, BeforeValidator(_text)]
Names = Annotated[list[str], BeforeValidator(_listed)]
Words = Annotated[list[str], BeforeValidator(_split)]
Sources = Annotated[list[Any], BeforeValidator(_listed)]  # names, or in Python also data sets and lists of rows
Rewards = Annotated[list[str | Callable[..., Any]], BeforeValidator(_listed)]
Estimators = Annotated[list[str | type], BeforeValidator(_split)]
Trackers = Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_listed)]
JsonObject = Annotated[
    dict[str, Any], BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
]


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as errors:
            raise self._explained(errors) from None

    @classmethod
    def _explained(cls, errors: ValidationError) -> UserError:
        error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
        if not error["loc"]:
            return UserError(str(error["ctx"]["error"]))
        name = str(error["loc"][0])
        if error["type"] == "extra_forbidden":
            return UserError(f"There is no setting {name!r}. {trl_pointer(name) or suggestion(name, cls.model_fields)}")
        if error["type"] == "missing":
            return UserError(f"The setting {name!r} is needed: give --{name.replace('_', '-')}.")
        return UserError(f"{name} cannot be {brief(repr(error['input']), 60)}. {error['msg']}.")

    @classmethod
    def load(cls, file: str | Path | None = None, **overrides: Any) -> Self:
        """The defaults, then a TOML file, then the overrides."""
        file = Path(file).expanduser() if file else None
        try:
            values = tomllib.loads(file.read_text(encoding="utf-8-sig")) if file else {}
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read the settings in {file}: {brief(error)}.") from error
        if file and file.name == "config.toml" and "out" in values and is_run(file.parent):
            values["out"] = str(file.parent)  # a run that was copied or moved is itself, and not its original
        return cls(**{key.replace("-", "_"): value for key, value in values.items()} | overrides)

    def part(self, kind: type["Settings"]) -> dict[str, Any]:
        """The values of the settings that `kind` declares."""
        return {name: getattr(self, name) for name in kind.model_fields}

    def given(self) -> dict[str, Any]:
        """The values of the settings that were not left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def left_out(self, kind: type["Settings"]) -> set[str]:
        """The settings of `kind` that were left at their defaults."""
        return kind.model_fields.keys() - self.model_fields_set

    def filled_from(self, stored: Mapping[str, Any], kind: type["Settings"]) -> Self:
        """With the stored values of the settings of `kind` that were left out, so they outlast a change of defaults."""
        return self.replace(**{name: stored[name] for name in self.left_out(kind) & stored.keys()})

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def stored(self) -> dict[str, Any]:
        """The values as TOML can hold them: nothing for None, and a function or a class by its name."""
        values = {name: value for name, value in self if value is not None}
        if "reward" in values:
            values["reward"] = [name_of(reward) for reward in values["reward"]]
        for name in values.keys() & {"data", "eval_data"}:
            values[name] = values[name] if all(isinstance(source, str) for source in values[name]) else []
        if "estimator" in values:
            values["estimator"] = name_of(values["estimator"])
        return values


def name_of(given: str | Callable[..., Any]) -> str:
    return given if isinstance(given, str) else getattr(given, "__name__", type(given).__name__)


class DataSettings(Settings):
    """Problems"""

    data: Sources = setting([], "Files, folders, Hub data sets as NAME[:CONFIG][@SPLIT], or builtin:arithmetic.")
    split: str | None = setting(None, "The split to read. By default train, or test when evaluating.")
    prompt_column: str | None = setting(None, "The column of the prompt: a name, a.b, or a position from 1.")
    answer_column: str | None = setting(None, "The column of the gold answer, or none.")
    choices_column: Names = setting([], "The column of the options, or none; repeat for a column each.")
    tests_column: str | None = setting(None, "The column of a program's tests, or none.")
    header: bool | None = setting(None, "Whether a table's first row names its columns. By default it does.")
    encoding: str | None = setting(None, "The encoding of text files. By default UTF-8, or else one that Excel writes.")
    prefill: bool | None = setting(
        None, "Whether a prompt's last assistant message is a prefill, which the model continues."
    )
    prompt_template: str | None = setting(None, 'Build the prompt from columns, as in "{Body} {Question}".')
    system_prompt: str | None = setting(None, "A system message, in place of any that the data has.")
    first_option: Annotated[int, Field(ge=0, le=1)] | None = setting(
        None, "0 or 1: the index that a gold gives to the first option."
    )
    decimal_comma: bool | None = setting(None, "Whether a gold such as 1,250 in a CSV file means 1.25.")


class RewardSettings(Settings):
    """Rewards"""

    reward: Rewards = setting([], "math, choice, exact, code, auto or FILE.py:FUNC; repeat to sum several.")
    reward_weights: Annotated[list[float], BeforeValidator(_split)] = setting(
        [], "One weight for each reward, as in 1,1,0.5. By default all are 1."
    )
    accuracy_from: str | None = setting(None, "The reward that measures accuracy: 1 or more from it is a right reply.")
    instruction: str | None = setting(
        None, "The line added to each prompt that says how to answer. By default the verifier's own."
    )
    reward_timeout: float = setting(10.0, "Seconds for a program's tests, or for your function on one row.", gt=0)
    reward_memory_gb: float = setting(4.0, "Memory for a program, or for a worker that runs your function.", gt=0)
    reward_python: Name | None = setting(
        None, "A Python environment whose packages programs may import, by its folder."
    )
    reward_workers: int | None = setting(None, "Checks that run side by side. By default one a core, up to 8.", ge=1)
    reward_in_process: bool = setting(False, "Run your function in the main process, on whole batches, with no limits.")
    check_golds: bool = setting(
        True, "Check at the start that gold answers earn the reward, and that empty or copied replies do not."
    )

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != max(1, len(self.reward)):
            raise ValueError(f"There are {len(self.reward_weights)} reward_weights for {len(self.reward)} rewards.")
        return self


def has_only_own_rewards(settings: Settings) -> bool:
    """Whether every reward is a user's function, which may need no gold, or one of any kind."""
    rewards = getattr(settings, "reward", [])
    return bool(rewards) and all(callable(reward) or ".py:" in reward for reward in rewards)


class DeviceSettings(Settings):
    """Device"""

    device: Literal["auto", "cpu", "cuda"] = setting("auto", "Where models run. auto takes a GPU if there is one.")


class EncoderSettings(DeviceSettings):
    """Codebook"""

    encoder: Name = setting("sentence-transformers/all-MiniLM-L6-v2", "The sentence-transformers model for prompts.")
    encoder_layer: int | None = setting(
        None, "--encoder is a language model: take the mean of its hidden states at this layer, counted from 1.", ge=1
    )
    plain_codebook: bool = setting(
        False, "Build the paper's codebook: embed whole prompts, with their boilerplate, and ignore their length."
    )


class ClusterSettings(EncoderSettings):
    """Codebook"""

    clusters: Annotated[int, Field(ge=1, le=MAX_CLUSTERS)] | Literal["auto"] = setting(
        "auto", "K, the number of k-means clusters. auto takes as many as training can still visit often."
    )
    prompts_per_step: int = setting(16, "Prompts in a training step.", ge=1, le=65_536)
    seed: int = setting(0, "The seed of everything random.", ge=0, lt=2**31)


class ModelSettings(DeviceSettings):
    """Model and sampling"""

    model: Name = setting(..., "A Hub name, a model's or an adapter's folder, a run or a checkpoint.", min_length=1)
    trust_remote_code: bool = setting(False, "Run code that comes with the model.")
    precision: Literal["auto", "fp32", "bf16"] = setting(
        "auto", "The dtype of activations and frozen weights. auto is bf16 if the device has it natively."
    )
    load_in_4bit: bool = setting(False, "Quantise the frozen weights to NF4 with bitsandbytes, for QLoRA.")
    engine: Literal["auto", "shared", "plain"] = setting(
        "auto",
        "shared computes each prompt once for its group; plain uses transformers' generate. "
        "auto takes shared where it is exact.",
    )
    sampler: Literal["auto", "native", "vllm"] = setting(
        "auto", "What samples the completions. auto takes vLLM on a GPU if our engine has no CUDA graphs for the model."
    )
    chat_template: bool = setting(True, "Use the model's chat template, if it has one.")
    chat_template_args: JsonObject = setting(
        {}, "Arguments of the chat template, as in '{\"enable_thinking\": false}'."
    )
    max_new_tokens: int = setting(1024, "The most tokens in a completion.", ge=1, le=2**20)
    stop: Names = setting([], "Text that ends a completion; repeat for several.")
    top_k: int = setting(0, "Sample among this many likeliest tokens; 0 is all.", ge=0)
    top_p: float = setting(1.0, "Sample among the likeliest tokens that hold this much probability.", gt=0, le=1)
    micro_batch_tokens: int | None = setting(
        None, "The most tokens in one forward and backward pass. By default chosen from memory.", ge=1
    )
    wave_tokens: int | None = setting(
        None, "The most tokens in the KV cache while sampling. By default chosen from memory.", ge=1
    )


class GRPOSettings(Settings):
    """BV-Blend"""

    delta: float = setting(1e-8, "A small constant that keeps the advantage's denominator above 0.", gt=0)


class BVBlendSettings(GRPOSettings):
    """BV-Blend"""

    ema_rate: float = setting(
        0.1,
        "The weight of the newest batch in a cluster's moving average. Higher forgets faster: "
        "0.1 keeps about ten visits, and 0.9 little more than the last.",
        gt=0,
        le=1,
    )
    confidence_temperature: float = setting(
        1.0,
        "T in the history's weight, exp(-standard error / T). Higher gives the history more weight.",
        gt=0,
    )
    prior_count: float = setting(
        8.0, "The sample count that a cluster's history starts with, on its first visit.", gt=0
    )
    prior_variance: float = setting(
        0.25, "The reward variance that a cluster's history starts with, for rewards that span 0 to 1.", ge=0
    )
    count_offset: float = setting(1.0, "Added to a cluster's sample count when its standard error is computed.", ge=0)
    max_advantage: float = setting(
        50.0,
        "A group whose largest advantage exceeds this is scaled down to it. The paper has no bound: inf.",
        gt=0,
        allow_inf_nan=True,
    )
    reward_range: float | None = setting(
        None, "The largest reward less the smallest. By default it is measured; the paper assumes 1.", gt=0
    )
    fixed_weight: float | None = setting(
        None,
        "For ablations: give the history this constant weight, in every cluster that has been visited.",
        ge=0,
        le=1,
    )


class EmbedConfig(EncoderSettings, DataSettings):
    """Output"""

    out: Name = setting(..., "The safetensors file to write.", min_length=1)


class CodebookConfig(ClusterSettings, RewardSettings, DataSettings, ModelSettings):
    """Building"""

    out: Name = setting(..., "The folder to write.", min_length=1)
    embeddings: Name | None = setting(None, "A file from `embed` on the same data, to use instead of the encoder.")
    cluster_column: str | None = setting(None, "A column of your own labels, which become the clusters.")
    difficulty_column: str | None = setting(
        None, "A column of numbers or booleans, which may have gaps. The clusters lie along its direction."
    )
    difficulty_from: Names = setting([], "Learn difficulty from the rewards of a run, or of saved completions.")
    pilot: int = setting(0, "Learn difficulty by sampling --model on this many of the prompts; 1,000 will do.", ge=0)
    pilot_samples: int = setting(8, "Completions for each prompt of the pilot.", ge=1, le=MAX_GROUP_SIZE)
    model: Name = setting("", "The model of the pilot: a Hub name, a folder, a run or a checkpoint.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = [
            name for name in ("cluster_column", "difficulty_column", "difficulty_from", "pilot") if getattr(self, name)
        ]
        if len(given) > 1:
            raise ValueError(f"Give {given[0]} or {given[1]}, not both.")
        if bool(self.pilot) != bool(self.model) or 0 < self.pilot < FEWEST_RATED_PROMPTS:
            raise ValueError(f"A pilot needs both --model and --pilot, of {FEWEST_RATED_PROMPTS} prompts or more.")
        return self


class InspectConfig(DataSettings):
    """Audit"""

    codebook: Name = setting(..., "A codebook's folder, or a run.", min_length=1)
    difficulty_column: str | None = setting(None, "A column of --data, of numbers or booleans, to take as the reward.")
    run: Name | None = setting(None, "A run, for its rewards and its clusters' history.")
    try_clusters: Annotated[list[Annotated[int, Field(ge=1, le=256)]], BeforeValidator(_split)] = setting(
        [], "Other values of K to judge by the same rewards, as in 4,16,64."
    )
    try_columns: Names = setting([], "A column of --data to judge as clusters; repeat for several.")
    examples: int = setting(3, "Central and outlying prompts to show of each cluster.", ge=0)
    html: Name | None = setting(None, "Write the audit, with a map of the corpus, to this page.")


class ScoreConfig(RewardSettings, DataSettings):
    """Scoring"""

    completion_column: str | None = setting(None, "The column of the completion.")
    strict: bool = setting(False, "Judge a reply that marks no answer as training does, and not by its last value.")


class EvaluateConfig(RewardSettings, DataSettings, ModelSettings):
    """Evaluation"""

    samples: int = setting(1, "Completions for each problem.", ge=1, le=MAX_GROUP_SIZE)
    limit: int | None = setting(None, "Take only the first problems of each data set.", ge=1)
    temperature: float | None = setting(None, "By default 0 (greedy) for one sample and 0.6 for several.", ge=0)
    seed: int = setting(0, "The seed of the sampling.", ge=0, lt=2**31)
    save_completions: Name | None = setting(None, "Write each completion and its reward to this JSON Lines file.")


class TrainConfig(BVBlendSettings, ClusterSettings, RewardSettings, DataSettings, ModelSettings):
    """Training"""

    out: Name = setting(..., "The run's folder. The same command again resumes it.", min_length=1)
    model: Name = setting(
        "", "A Hub name, a model's or an adapter's folder, a run or a checkpoint. --from has its own."
    )
    from_run: Name | None = setting(
        None, "Fork this run or checkpoint: go on with its weights, optimiser, history, step and other settings."
    )
    codebook: Name | None = setting(
        None, "A folder from build-codebook. By default one is built, if the estimator needs it."
    )
    allow_reward_change: bool = setting(False, "Resume the run even though its reward function has been edited.")
    estimator: str | type = setting(
        "bvblend", "How rewards become advantages: bvblend, grpo, dr-grpo, rloo, dapo, krpo or rl-zvp."
    )
    steps: int = setting(100, "Training steps.", ge=1)
    max_batches: int | None = setting(None, "Stop once so many batches are sampled, counting dapo's extra ones.", ge=1)
    max_sampling_rounds: int = setting(
        4, "dapo drops groups with equal rewards and samples more. This is the most batches for one step.", ge=1
    )
    ablate_clusters: Literal["one", "shuffled"] | None = setting(
        None, "For ablations: put all prompts in one cluster, or shuffle which cluster each is in."
    )
    group_size: int = setting(8, "Completions sampled for each prompt, which form its group.", ge=1, le=MAX_GROUP_SIZE)
    temperature: float = setting(1.0, "The sampling temperature. The training pass uses it too.", gt=0)
    shuffle: bool = setting(True, "Take the problems in a new random order each time through.")
    lora_rank: int = setting(16, "LoRA's rank; 0 trains all weights.", ge=0, le=4096)
    lora_alpha: float | None = setting(
        None, "LoRA's alpha: the update is scaled by alpha / rank. By default twice the rank.", gt=0
    )
    lora_targets: Words = setting([], "The layers that get LoRA, as in q_proj,v_proj. By default all linear ones.")
    lr: float | None = setting(None, "The learning rate. By default 1e-5 with LoRA and 1e-6 for all weights.", gt=0)
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the learning rate decays after the warm-up, towards 0 at --steps."
    )
    warmup_steps: int = setting(0, "Steps over which the learning rate rises to --lr.", ge=0)
    weight_decay: float = setting(0.0, "AdamW's weight decay.", ge=0)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm; inf for none.", gt=0, allow_inf_nan=True)
    minibatches: int = setting(
        1, "Split each step's prompts into this many minibatches, with an optimiser update for each.", ge=1
    )
    epochs: int = setting(
        1,
        "PPO's epochs: how often each step's completions are trained on. "
        "These are not passes over the data; --steps sets the length of a run.",
        ge=1,
    )
    eps: float = setting(
        0.2,
        "PPO's clip: the probability ratio is clipped to 1 ± this. It acts only with several minibatches or epochs.",
        gt=0,
    )
    eps_high: float | None = setting(None, "Clip the ratio above 1 + this. By default --eps; 0.28 with dapo.", gt=0)
    normalise_rewards: bool = setting(
        False, "Compute each reward's advantages by itself and sum those, so that a reward's scale does not matter."
    )
    importance_cap: float | None = setting(
        None,
        "Weigh tokens by policy / sampler probability, up to this; 0 is off. By default 2 with vLLM, else 0.",
        ge=0,
    )
    kl_coef: float = setting(0.0, "The weight of the KL penalty against the starting model.", ge=0)
    entropy_coef: float = setting(0.0, "The weight of the entropy bonus.", ge=0)
    mask_truncated: bool = setting(False, "Leave completions that hit the token limit out of the loss.")
    gradient_checkpointing: bool | None = setting(None, "Recompute activations. By default only if they do not fit.")
    eval_data: Sources = setting([], "Problems to evaluate on, before, during and after training.")
    eval_every: int = setting(50, "Steps between evaluations; with dapo, sampled batches.", ge=1)
    eval_limit: int | None = setting(None, "Take only the first problems of each evaluation set.", ge=1)
    eval_samples: int = setting(1, "Completions for each evaluation problem.", ge=1, le=MAX_GROUP_SIZE)
    save_every: int | None = setting(None, "Steps between checkpoints, besides one every ten minutes.", ge=1)
    keep_checkpoints: int = setting(2, "How many of the newest checkpoints stay.", ge=1)
    log_to: Trackers = setting([], "Also send the metrics to tensorboard or wandb; repeat for both.")
    parallel: Literal["auto", "replicate", "shard"] = setting(
        "auto",
        "Under torchrun: replicate the optimiser's state on each rank, or shard it. auto shards if it does not fit.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.minibatches > self.prompts_per_step:
            raise ValueError(f"{self.prompts_per_step} prompts a step cannot fill {self.minibatches} minibatches.")
        if self.load_in_4bit and not self.lora_rank:
            raise ValueError("Weights in 4 bits cannot be trained. Give a --lora-rank above 0, or drop --load-in-4bit.")
        return self


class TrainFlags(TrainConfig):
    """Dry run"""

    dry_run: bool = setting(
        False, "Write no run. Take one step, and show a prompt, the rewards, the memory and the time."
    )
    out: Name = setting("", "The run's folder. The same command again resumes it. Only --dry-run needs none.")


class CompareConfig(TrainConfig):
    """Comparison"""

    out: Name = setting(..., "The folder for the runs and the results. The same command again resumes.", min_length=1)
    estimators: Estimators = setting(
        ["grpo", "bvblend"], "Names between commas. NAME:KEY=VALUE gives one its own setting, as in bvblend:lr=2e-5."
    )
    seeds: int = setting(3, "Runs of each estimator, with seeds counted from --seed.", ge=1, le=1000)
    eval_every: int = setting(0, "Sampled batches between evaluations. By default a tenth of --steps.", ge=0)
