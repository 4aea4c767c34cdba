"""All that `sp-train plan` has found, from top to bottom: in words, and for JSON."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sp_train.planning import report
from sp_train.planning.job import Job
from sp_train.planning.search import USABLE, Budget, Option, micro_batch_tokens, with_spare_memory

CLOSE = 1.03  # predicted speeds this close are no reason to change a recipe


@dataclass(frozen=True)
class Findings:
    job: Job
    budget: Budget
    tokens: int
    options: list[Option]  # that fit, with the recommended one first
    notes: list[str]
    own: Option | None = None  # a recipe's

    @property
    def best(self) -> Option:
        return self.options[0]

    @property
    def config(self) -> dict[str, Any]:
        return (report.fsdp_recipe if self.job.ep_size > 1 else report.deepspeed_config)(self.job, self.best)

    @cached_property
    def recipe_agrees(self) -> bool:
        """Whether the recipe fits, and is as good as the recommendation."""
        assert self.own is not None
        fast = CLOSE * self.own.speed.tokens_per_second >= self.best.speed.tokens_per_second
        return self.budget.admits(self.job, self.own.memory) and fast

    def in_words(self, written: Path | None) -> list[str]:
        lines = [report.describe(self.job, self.budget), *self.notes, ""]
        lines += [f"Predictions, not measurements, for {self.tokens:,} tokens:", ""]
        lines += [report.table(self.options, self.budget), ""]
        if self.own is not None:
            lines += self._about_the_recipe(self.own)
        if self.own is None or not self.recipe_agrees:
            lines.append(f"Recommended: {_named(self.best)}.")
            lines += [f"  {reason}" for reason in report.reasons(self.job, self.budget, self.options, self.tokens)]
            if self.own is not None:
                lines += ["Set these in the recipe:", *(f"  {line}" for line in self._recipe_keys())]
        if written:
            lines += ["", f"Wrote {written}."] if self.own else self._how_to_use(written)
        return lines

    def for_json(self) -> dict[str, Any]:
        findings = {
            "predicted": True,
            "tokens": self.tokens,
            "attention": report.attention_name(self.best),
            "recipe" if self.job.ep_size > 1 else "deepspeed": self.config,
            "micro_batch_tokens": micro_batch_tokens(self.job, self.budget, self.best, self.tokens),
            "reasons": report.reasons(self.job, self.budget, self.options, self.tokens),
            "notes": self.notes,
            "options": list(map(_plain, self.options)),
        }
        if self.own is not None:
            verdict = {"fits": self.budget.admits(self.job, self.own.memory), "recommended": self.recipe_agrees}
            findings["as_given"] = _plain(self.own) | verdict
        return findings

    def _about_the_recipe(self, own: Option) -> list[str]:
        job, budget, fits = self.job, self.budget, self.budget.admits(self.job, own.memory)
        needs = f"{report.amount(own.memory.total)} of the {report.amount(USABLE * budget.device)} that are usable"
        needs += f", and {report.amount(own.memory.host * job.ranks_per_node)} on each host" if own.memory.host else ""
        lines = [f"The recipe {'fits' if fits else 'does NOT fit'}: {_named(own)}.", f"  It needs {needs}."]
        lines.append(f"  {report.policy_in_words(job, own.policy)}")
        if not fits:
            return [*lines, ""]
        if not self.recipe_agrees:
            share = own.speed.tokens_per_second / self.best.speed.tokens_per_second
            return [*lines, f"  It has {share:.2f} of the recommended speed.", ""]
        lines.append("  These are the recommended settings.")
        faster = with_spare_memory(job, budget, own, self.tokens)
        if not own.needs_offload and (gain := faster.speed.tokens_per_second / own.speed.tokens_per_second) > CLOSE:
            setting = f"sp_train: {{keep_activations: {faster.policy.keep_activations}}}"
            lines.append(f"  Once it runs, `{setting}` would spend the spare memory on {gain - 1:.0%} more speed.")
        return lines

    def _recipe_keys(self) -> list[str]:
        section, engine = report.settings_section(self.job, self.best), self.best.engine
        keys = [f"size: {section.pop('size')}", f"attention: {report.attention_name(self.best)}"]
        if engine.zero >= 2 and not engine.fsdp and not (engine.offload_states and engine.zero == 2):
            keys.append(f"deepspeed: zero{engine.zero}{'-offload' if engine.offload_states else ''}")
        elif not engine.fsdp:  # it has no name
            keys.append(f"deepspeed: {json.dumps({'zero_optimization': self.config['zero_optimization']})}")
        return [*keys, f"sp_train: {json.dumps(section)}"]

    def _how_to_use(self, written: Path) -> list[str]:
        job, attention, divided = self.job, report.attention_name(self.best), self.job.ep_size > 1
        most = micro_batch_tokens(job, self.budget, self.best, self.tokens)
        flags = f"--attention {attention} --micro-batch-tokens {most}"
        if job.lora_rank:
            flags += f" --lora-rank {job.lora_rank}"
        if job.freeze_vision:
            flags += " --freeze-vision"
        use = "Run" if divided else f'Use it with attn_implementation="{attention}" and gradient checkpointing, or run'
        command = f"sp-train finetune {'' if divided else '--deepspeed '}{written} {flags} ..."
        return ["", f"Wrote {written}. {use}", f"  {command}"]


def _named(option: Option) -> str:
    return f"groups of {option.layout.size}, as {option.layout}, with {option.engine}"


def _plain(option: Option) -> dict[str, Any]:
    needed = asdict(option.memory) | {"working": option.memory.working}
    chosen: dict[str, Any] = {"layout": option.layout, "savings": option.engine, "mix": option.policy}
    totals = {"memory": needed, "size": option.layout.size, "total": option.memory.total}
    return {name: asdict(value) for name, value in chosen.items()} | asdict(option.speed) | totals
