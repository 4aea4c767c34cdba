"""The manual: its Python examples run on two ranks, its links lead somewhere, and it names all that is public."""

import contextlib
import re
import runpy
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import transformers

import sp_train
from sp_train.settings import Settings
from tests.finetune.lesson import write_chats
from tests.support.processors import save_tiny_model
from tests.support.training import fresh_engines

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = {
    "diffusion.md": "tests/diffusion/test_recipe.py",
    "finetune.md": "tests/finetune/test_adapters.py",
    "models.md": "tests/families/test_check.py",
    "megatron.md": "tests/megatron/checks.py",
}


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def names_for(page, folder):
    """What the examples take for granted."""
    ids = torch.arange(40, 52)
    q, k, v = torch.randn(3, 1, 6, 2, 8)
    name = str(folder / ("vision" if page.name in ("README.md", "vision.md") else "text"))
    classes = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "Trainer")
    return {
        **{kind: getattr(transformers, kind) for kind in classes},
        **{
            f"{prefix}{x}": tensor
            for prefix in ("", "image_", "text_")
            for x, tensor in zip("qkv", (q, k, v), strict=True)
        },
        "sp_train": sp_train,
        "name": name,
        "output_dir": str(folder / "out"),
        "use_cpu": True,
        "args": transformers.TrainingArguments(str(folder / "out"), use_cpu=True, max_steps=2),
        "dataset": [{"input_ids": ids + shift, "labels": ids + shift} for shift in range(2)],
        "batch": {"input_ids": ids[None], "labels": ids[None]},
        "tokenizer": transformers.AutoTokenizer.from_pretrained(name),
        "chats": str(folder / "chats.jsonl"),
        "prompts": ["Once upon a time", "Hello"],
        "model": runpy.run_path(str(ROOT / "recipes/diffusion_transformer.py"))["DiffusionTransformer"](),
        "pixels": torch.randn(1, 9, 12),
        "places": torch.rand(9, 2),
        "prompt": torch.ones(1, 3, dtype=torch.int64),
        "time": torch.rand(1),
    }


def run_examples(page, folder):
    for code in examples(page):
        fresh_engines()
        sp_train.enable()
        names = names_for(page, folder)
        with contextlib.chdir(ROOT):
            exec(compile(code, str(page), "exec"), names)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_tiny_model("llama", folder / "text")
    save_tiny_model("qwen3_vl", folder / "vision")
    write_chats(folder / "chats.jsonl", rows=2)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_python_examples_run(ranks, models, page):
    if page.name in RUN_ELSEWHERE:
        assert f"docs/{page.name}" in (ROOT / RUN_ELSEWHERE[page.name]).read_text()
    else:
        ranks(4 if "size=4" in "".join(examples(page)) else 2, run_examples, page, models)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_public_name_and_setting_is_in_the_manual():
    api, settings = ((ROOT / "docs" / name).read_text() for name in ("api.md", "settings.md"))
    assert [name for name in sp_train.__all__ if f"`{name}" not in api] == []
    assert [field.name for field in fields(Settings) if f"`{field.name}`" not in settings] == []


def test_the_core_runs_with_none_of_the_extras():
    script = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "accelerate", "deepspeed", "peft", "yaml", "PIL"]))
import torch, sp_train
sp_train.enable()
x = torch.randn(1, 5, 2, 8)
wanted = torch.nn.functional.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True)
torch.testing.assert_close(sp_train.attention(x, x, x, causal=True), wanted.transpose(1, 2))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
