"""What release 0.1.0 offered. A later one may add to it, but never take from it."""

import argparse
import ast
import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest

import sp_train
from sp_train.settings import Settings

SIGNATURES = {
    "Adapter": "*, lean=False, tiled_loss=True, packing=True, refused_inputs=()",
    "Gather": "sequence, at='output', *, dim=1",
    "Split": "sequence, at='output', *, dim=1",
    "apply_plan": "model, plan, *, check_inputs=True, group=None",
    "attention": """q, k, v, *, strategy='auto', causal=False, attention_mask=None, cu_seqlens=None, cu_seqlens_k=None,
        kv_sharded=True, equal_lengths=False, window=None, softcap=None, sinks=None, alibi_slopes=None, scale=None,
        dropout=0.0, deterministic=None, joint=None, joint_position='front', head_degree=None, group=None""",
    "disable": "",
    "enable": "config=None, *, size=None, **options",
    "group_sampler": "dataset, *, shuffle=True, seed=0, drop_last=False",
    "parallelize": "model",
    "register_adapter": "model_type, adapter",
    "replicate_mixer": "module",
    "token_entropy": "model, batch, *, temperature=1.0",
    "token_logprobs": "model, batch, *, temperature=1.0",
    "ops.gather_heads_scatter_sequence": "x, seq_dim=1, head_dim=2, *, lengths=None, heads=None, group=None",
    "ops.gather_sequence": "x, dim=1, *, lengths=None, group=None",
    "ops.gather_sequence_scatter_heads": "x, seq_dim=1, head_dim=2, *, lengths=None, group=None",
    "ops.pad": "x, dim=1, *, value=0, multiple=None, group=None",
    "ops.padding_mask": "length, *, device=None, group=None",
    "ops.slice_sequence": "x, dim=1, *, lengths=None, group=None",
    "ops.slice_with_whole_gradient": "x, dim=1, *, grad_scale=1.0, lengths=None, group=None",
    "ops.unpad": "x, padding, dim=1",
}
MEGATRON = {
    "parallelize_spec": "spec, *, kernel='auto'",
    "split_batch": "batch, config, *, group=None",
    "token_loss": "losses, loss_mask, config, *, group=None",
}
SETTINGS = {
    "size": None,
    "head_degree": None,
    "sequence_degree": None,
    "head_chunks": None,
    "kernel": "auto",
    "deterministic": False,
    "keep_logits": False,
    "keep_attention": True,
    "tiled_mlp": None,
    "tile_tokens": None,
    "offload_activations": False,
    "prefill_chunk": None,
    "timeout": 1800.0,
}
DATA_FLAGS = """media-root max-length too-long pack fps max-frames max-pixels image-kwargs video-kwargs allow-remote
    no-allow-remote skip-bad-rows no-skip-bad-rows streaming no-streaming split subset"""
FLAGS = {  # tests/finetune has those of `finetune`, with the recipes' keys
    "data": f"model json show trust-remote-code {DATA_FLAGS}",
    "verify": f"size strategy data weights adapters trust-remote-code {DATA_FLAGS}",
    "plan": """tokens devices memory per-node host-memory size zero offload lora-rank freeze-vision media-share dtype
        cpu output json trust-remote-code""",
    "doctor": "dtype kernel head-dim size megabytes timeout",
}


def assert_extends(present, released):
    """Every released parameter is as it was, and every new one is optional and comes after the positional ones."""
    wanted = inspect.signature(eval(f"lambda {' '.join(released.split())}: None")).parameters
    got = {name: p.replace(annotation=p.empty) for name, p in inspect.signature(present).parameters.items()}
    assert {name: got.get(name) for name in wanted} == wanted
    positional = [name for name, p in wanted.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert list(got)[: len(positional)] == positional
    assert all(p.default is not p.empty for name, p in got.items() if name not in wanted)


@pytest.mark.parametrize("name", SIGNATURES)
def test_names_and_arguments(name):
    assert_extends(eval(f"sp_train.{name}"), SIGNATURES[name])


def test_megatrons_names_and_arguments():
    """Read from the source, since importing it needs megatron-core."""
    folder = Path(sp_train.__file__).parent / "megatron"
    trees = [ast.parse(path.read_text()) for path in folder.glob("*.py")]
    found = {node.name: node.args for tree in trees for node in tree.body if isinstance(node, ast.FunctionDef)}
    for name, released in MEGATRON.items():
        assert f'"{name}"' in (folder / "__init__.py").read_text()
        for argument in (*found[name].args, *found[name].kwonlyargs):
            argument.annotation = None
        assert_extends(eval(f"lambda {ast.unparse(found[name])}: None"), released)


def test_errors_adapters_and_settings():
    assert issubclass(sp_train.SequenceParallelError, RuntimeError)
    assert issubclass(sp_train.UnsupportedModelError, sp_train.SequenceParallelError)
    assert issubclass(sp_train.BatchMismatchError, sp_train.SequenceParallelError)
    assert sp_train.Adapter(mixers={"Mixer": sp_train.replicate_mixer}).mixers
    assert dataclasses.asdict(Settings()).items() >= SETTINGS.items()
    for kernel in ("flash2", "flash4", "torch_cuda", "torch_cpu", "ascend", "reference"):
        assert Settings(kernel=kernel).kernel == kernel


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"sp_train.cli.{command}").add_arguments(parser)
    assert {f"--{flag}" for flag in FLAGS[command].split()} <= parser._option_string_actions.keys()
