"""Steps one after another, with their logs, evaluations and checkpoints, from wherever the run last stopped."""

from collections.abc import Sequence
from time import monotonic
from typing import Any

from bvblend.checkpoint import Checkpoint, load_newest_checkpoint, save_checkpoint
from bvblend.evaluation import measure
from bvblend.policy import save_model
from bvblend.records import Problem
from bvblend.run import Run
from bvblend.terminal import progress, say
from bvblend.training.health import Health
from bvblend.training.interrupts import Interrupts
from bvblend.training.step import Trainer

SECONDS_BETWEEN_CHECKPOINTS = 600


class Loop:
    def __init__(self, trainer: Trainer, run: Run, model: Any, held_out: Sequence[Problem]) -> None:
        self.trainer, self.config, self.run, self.model, self.held_out = trainer, trainer.config, run, model, held_out
        self.step = self.saved_step = 0  # the last that was finished, and the last in a checkpoint
        self.evaluated_step = -1
        self.saved_at = monotonic()
        self.interrupts = Interrupts()

    def train(self) -> None:
        self._resume()
        with self.interrupts:
            try:
                self._take_steps()
            except BaseException:
                if not self.interrupts.holding and self.step > self.saved_step:  # held, the state is between two steps
                    self._save()
                    say(f"Saved step {self.step} in {self.run.folder}. The same command goes on from there.")
                raise
            self._save()

    def _take_steps(self) -> None:
        config, health = self.config, Health()
        self._evaluate_if_due()
        with progress("Step", config.steps, self.step) as advance:
            while self.step < config.steps:
                metrics, completions = self.trainer.step(self.step + 1, before_change=self.interrupts.hold)
                self.run.log("completions.jsonl", completions)
                self.run.log("metrics.jsonl", [metrics])
                self.step += 1
                self.interrupts.release()

                reward = "none" if metrics["reward_mean"] is None else f"{metrics['reward_mean']:.2f}"
                advance(
                    1,
                    f"reward {reward}  signal {metrics['signal_share']:.0%}  cut off {metrics['truncated_share']:.0%}",
                )
                health.check(metrics, completions, is_last=self.step == config.steps)
                self._evaluate_if_due()
                overdue = monotonic() + metrics["seconds"] - self.saved_at > SECONDS_BETWEEN_CHECKPOINTS
                if self.step < config.steps and (overdue or (config.save_every and self.step % config.save_every == 0)):
                    self._save()

    def _evaluate_if_due(self) -> None:
        config = self.config
        due = self.step % config.eval_every == 0 or self.step == config.steps
        if self.held_out and due and self.step > self.evaluated_step:
            evaluation, _ = measure(self.trainer.sampler, self.held_out, config.eval_samples, None, config.seed)
            self.interrupts.hold()
            self.run.log("evaluations.jsonl", [{"step": self.step, **evaluation.as_dict()}])
            self.evaluated_step = self.step
            self.interrupts.release()
            say(f"Step {self.step}: held-out accuracy {evaluation.overall.accuracy:.3f}.")

    def _save(self) -> None:
        self.interrupts.hold()
        trainer, logs = self.trainer, self.run.log_sizes()
        state = {"estimator": trainer.estimator.state_dict(), "logs": logs, "evaluated_step": self.evaluated_step}
        if self.step > self.saved_step:
            checkpoint = Checkpoint(self.step, trainer.learner.state_dict(), state)
            save_checkpoint(self.run.checkpoints, checkpoint, self.config.keep_checkpoints)
        save_model(self.model, trainer.sampler.tokenization.tokenizer, self.run.folder / "model")
        self.saved_step, self.saved_at = self.step, monotonic()
        self.interrupts.release()

    def _resume(self) -> None:
        checkpoint = load_newest_checkpoint(self.run.checkpoints)
        if checkpoint is None:
            self.run.rewind_logs({})
            return
        self.trainer.learner.load_state_dict(checkpoint.tensors)
        self.trainer.estimator.load_state_dict(checkpoint.state["estimator"])
        self.run.rewind_logs(checkpoint.state["logs"])
        self.step = self.saved_step = checkpoint.step
        self.evaluated_step = checkpoint.state["evaluated_step"]
        say(
            f"Resuming after step {self.step}."
            if self.step < self.config.steps
            else "The run is finished; a higher --steps extends it."
        )
