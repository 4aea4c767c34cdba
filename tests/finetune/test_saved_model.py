"""What is saved is what was trained, as stock transformers and plain peft see it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from sp_train.data import DataOptions
from sp_train.finetune.model_files import serve_script
from sp_train.finetune.output import saved_data_options
from sp_train.models.loading.lora import add_adapter, lora_config
from tests.families.configs import family_config
from tests.finetune.jobs import succeed
from tests.finetune.test_adapters import TIED, config_of, merged
from tests.support.processors import save_tiny_model, tiny_model

QUESTION = {"role": "user", "content": "Where is the boat?"}


def tensors_in(folder):
    """As programs read them that go by the index."""
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: load_file(folder / shard)[name] for name, shard in shards.items()}


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["full", "merged"])
def test_a_base_model_learns_to_chat_and_keeps_all_that_it_came_with(ranks, output, tmp_path, lora):
    base = Path(save_tiny_model("qwen2", tmp_path / "base"))
    tokenizer = AutoTokenizer.from_pretrained(base, eos_token="<|endoftext|>")  # its turns end with <|im_end|>
    tokenizer.save_pretrained(base)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"eos_token_id": tokenizer.eos_token_id}))
    (base / "generation_config.json").write_text(
        json.dumps({"eos_token_id": tokenizer.eos_token_id, "temperature": 0.6})
    )
    head = {"mtp.fc.weight": torch.randn(3, 4), "model.layers.2.eh_proj.weight": torch.randn(2, 2)}
    save_file(load_file(base / "model.safetensors") | head, base / "model.safetensors", {"format": "pt"})
    (tmp_path / "pier.jsonl").write_text(json.dumps({"messages": [QUESTION, {"role": "assistant", "content": "Pier"}]}))

    words = ["--model", base, "--data", tmp_path / "pier.jsonl", "--output", output, "--fps", 3]
    succeed(1, *words, "--max-steps", 25, "--learning-rate", 1e-2, *["--lora"] * lora)
    model = merged(output, tmp_path / "merged") if lora else AutoModelForCausalLM.from_pretrained(output)
    folder = Path(model.name_or_path)
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "Pier<|im_end|>"
    assert model.config.use_cache and model.generation_config.temperature == 0.6
    saved = tensors_in(folder)
    assert saved.keys() == load_file(base / "model.safetensors").keys()
    assert all(torch.equal(saved[name], tensor) for name, tensor in head.items())
    assert saved_data_options(folder)["fps"] == 3 and (folder / "serve.sh").exists()


def test_the_serving_script_gives_vllm_the_frames_and_the_length_of_the_run(tmp_path):
    (tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    folder, options = tmp_path / "my model", DataOptions(fps=0.5, max_frames=9600)
    folder.mkdir()
    (folder / "serve.sh").write_text(serve_script(config_of("qwen3_vl"), options, longest=10**6, has_videos=True))

    def serve():
        path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.run(["sh", folder / "serve.sh", "--port", "1"], env=path, capture_output=True, text=True)

    verb, model, *flags = serve().stdout.splitlines()
    assert (verb, model) == ("serve", str(folder))
    assert dict(zip(flags[::2], map(json.loads, flags[1::2]), strict=True)) == {
        "--max-model-len": 10**6,
        "--hf-overrides": {"text_config": {"max_position_embeddings": 10**6}},
        "--media-io-kwargs": {"video": {"fps": 0.5, "max_frames": 9600, "num_frames": 9600}},
        "--port": 1,
    }
    (folder / "adapter_config.json").touch()
    assert serve().returncode == 1 and "sp-train merge" in serve().stderr


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize(
    ("fields", "stays_tied"),
    [
        ({"target_modules": ["q_proj"]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, False),
    ],
)
def test_merging_on_a_tied_model_gives_what_plain_peft_computes(tmp_path, fields, stays_tied):
    base = shutil.copytree(TIED, tmp_path / "base")
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**fields))
    for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
        torch.nn.init.normal_(weight, std=0.1)
    adapted.save_pretrained(tmp_path / "adapter")
    model, ids = merged(tmp_path / "adapter", tmp_path / "merged"), torch.arange(9)[None]
    torch.testing.assert_close(model(ids).logits, adapted(ids).logits)
    assert model.config.tie_word_embeddings == stays_tied


@pytest.mark.parametrize("family", ["nemotron_h", "falcon_h1", "mixtral", "qwen2_moe", "gpt_oss", "qwen3_vl_moe"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_lora_goes_by_one_rule_and_plain_peft_loads_it(tmp_path, family, dropout):
    def build():
        if family == "qwen3_vl_moe":
            return tiny_model(family)
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(family_config(family))

    base = build()
    has_experts = any(name.endswith("experts.down_proj") for name, _ in base.named_parameters())
    adapted = add_adapter(base, lora_config(base, r=2, lora_dropout=dropout, init_lora_weights=False)).eval()
    trained = [name for name, weight in adapted.named_parameters() if weight.requires_grad]
    assert any(".experts." in name for name in trained) == (has_experts and not dropout)
    assert any(".q_proj." in name for name in trained)
    assert not [
        name for name in trained for word in ("visual", "lm_head", ".gate.", "router", "out_proj") if word in name
    ]

    adapted.save_pretrained(tmp_path)
    loaded, ids = peft.PeftModel.from_pretrained(build(), tmp_path).eval(), torch.arange(9)[None]
    assert loaded.state_dict().keys() == adapted.state_dict().keys()
    torch.testing.assert_close(loaded(ids).logits, adapted(ids).logits)
