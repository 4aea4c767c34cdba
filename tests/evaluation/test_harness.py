"""The recipe for lm-evaluation-harness, on local tasks, against the harness's own model class on one process."""

import runpy
from pathlib import Path

import pytest
import torch.distributed as dist
import yaml

from tests.evaluation.cases import write_rows
from tests.evaluation.test_command import save_lively_model

pytestmark = pytest.mark.slow
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "label"},
    "loglikelihood": {"metric_list": [{"metric": "acc"}]},  # perplexity's error is bootstrapped, which is slow
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
    "generate_until": {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 4}},
}


def responses(results):
    return {task: [sample["resps"] for sample in samples] for task, samples in results["samples"].items()}


def run(folder):
    """The recipe's responses on one group and on two, and the stock ones."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
    from transformers import AutoModelForCausalLM

    main = runpy.run_path(str(Path(__file__).parents[2] / "recipes" / "lm_harness.py"))["main"]
    words = f"--batch-size 3 --max-length 70 --tasks {' '.join(TASKS)}".split()
    paths = "--model", folder / "model", "--include-path", folder / "tasks", "--output", folder / "results.json"
    results = [main([*words, *map(str, paths), "--size", size]) for size in "21"]
    if dist.get_rank() > 0:
        return None
    stock = HFLM(AutoModelForCausalLM.from_pretrained(folder / "model"), tokenizer=str(folder / "model"), max_length=70)
    tasks = TaskManager(include_path=str(folder / "tasks"), include_defaults=False)
    return [*map(responses, results)], responses(lm_eval.simple_evaluate(stock, tasks=[*TASKS], task_manager=tasks))


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def test_every_kind_of_request_gets_the_stock_response(ranks, tmp_path):
    pytest.importorskip("lm_eval")
    save_lively_model("llama", tmp_path / "model")
    rows = [{"text": "The owl flies at night. " * n, "choices": ["owl", "a cod"], "label": n % 2} for n in (1, 2, 5)]
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(write_rows(tmp_path / "rows.jsonl", rows))}}
    (tmp_path / "tasks").mkdir()
    for kind, own in TASKS.items():
        task = {"task": kind, "output_type": kind, "test_split": "train", "doc_to_text": "text", "doc_to_target": "owl"}
        (tmp_path / "tasks" / f"{kind}.yaml").write_text(yaml.safe_dump(task | data | own))

    (runs, wanted), _ = ranks(2, run, tmp_path)
    for got in runs:
        for task in TASKS:
            close = [pytest.approx(x, rel=1e-5) if isinstance(x, float) else x for x in flat(wanted[task])]
            assert close and flat(got[task]) == close, task
    assert (tmp_path / "results.json").exists()
