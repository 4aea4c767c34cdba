"""The progress bar. In a log file, where a bar would be one endless line, each logged step gets a line instead."""

import sys
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerState, TrainingArguments

_TIMINGS = ("_runtime", "_time", "_per_second")


class ProgressBar(TrainerCallback):
    def __init__(self) -> None:
        self.bar = tqdm(disable=True)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        shown = state.is_world_process_zero and sys.stderr.isatty() and not args.disable_tqdm
        self.bar = tqdm(total=state.max_steps, initial=state.global_step, unit="step", disable=not shown)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: TrainerState, control: Any, *, logs: dict[str, float], **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        step = f"step {state.global_step}/{state.max_steps}"
        if "eval_loss" in logs:
            names = [name for name in logs if name.startswith("eval_") and not name.endswith(_TIMINGS)]
            measures = (f"{name.removeprefix('eval_')} {logs[name]:.4f}" for name in names)
            tqdm.write(f"{step}: held-out {', '.join(measures)}")
        if "loss" in logs:
            figures = [f"loss {logs['loss']:.4f}"]
            if "train_tokens_per_second" in logs:
                figures.append(f"{logs['train_tokens_per_second']:,.0f} tokens/s")
            figures.append(f"peak memory {logs['peak_memory_gib']:.1f} GiB")
            figures.append(f"{logs['model_tflops_per_rank']:.3g} TFLOP/s a rank")
            figures.append(f"{logs['data_wait_share']:.0%} waiting for data")
            if "rewards/accuracies" in logs:
                figures.append(f"chosen wins {logs['rewards/accuracies']:.0%}")
            if logs["skipped_steps"]:
                figures.append(f"{logs['skipped_steps']} step(s) skipped so far")
            if self.bar.disable:
                tqdm.write(f"{step}: {', '.join(figures)}")
            else:
                self.bar.set_postfix_str(", ".join(figures))
        sys.stdout.flush()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.close()
