"""Trains a small Megatron-Core GPT on packed documents, with context parallelism and without Transformer Engine.

    torchrun --nproc-per-node 4 recipes/megatron_gpt.py --context-parallel 2 --tensor-parallel 2

The model, DDP, schedule and optimizer are Megatron's own. sp_train adds the three calls that it is imported for.
"""

import argparse
import os
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

from sp_train.megatron import parallelize_spec, split_batch, token_loss

VOCABULARY = 64


def packed_batches(tokens, device):
    """Made-up documents that count upwards. Seeded by data-parallel rank, so a model's ranks get the same ones."""
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
    while True:
        inner = torch.randint(1, tokens, (3,), generator=generator)
        cu_seqlens = torch.cat([torch.tensor([0, tokens]), inner]).unique()
        firsts = torch.randint(VOCABULARY, (len(cu_seqlens) - 1,), generator=generator)
        ids = (firsts.repeat_interleave(cu_seqlens.diff()) + torch.arange(tokens))[None].to(device)
        yield {"tokens": ids % VOCABULARY, "labels": (ids + 1) % VOCABULARY, "cu_seqlens": cu_seqlens}


def forward_step(config, batches, model):
    batch = split_batch(next(batches), config)
    for_experts = {"padding_mask": batch["padding_mask"]} if "padding_mask" in batch else {}
    losses = model(
        batch["tokens"],
        batch["position_ids"],
        batch["attention_mask"],
        labels=batch["labels"],
        packed_seq_params=batch["packed_seq_params"],
        **for_experts,
    )
    return losses, partial(token_loss, loss_mask=batch["loss_mask"], config=config)


def train(args, device):
    """Returns each step's loss."""
    parallel_state.initialize_model_parallel(args.tensor_parallel, context_parallel_size=args.context_parallel)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        num_query_groups=2,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=args.tensor_parallel,
        context_parallel_size=args.context_parallel,
        cp_comm_type=args.cp_comm_type,
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    spec = parallelize_spec(get_gpt_layer_local_spec())
    gpt = GPTModel(config, spec, VOCABULARY, args.tokens, position_embedding_type="rope").to(device)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-3), [model])

    batches, history = packed_batches(args.tokens, device), []
    for step in range(args.steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        reports = get_forward_backward_func()(
            forward_step_func=partial(forward_step, config),
            data_iterator=batches,
            model=model,
            num_microbatches=2,
            seq_length=args.tokens,
            micro_batch_size=1,
        )
        optimizer.step()
        totals = sum(report["lm loss"] for report in reports)
        dist.all_reduce(totals, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
        history.append((totals[0] / totals[1]).item())
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {history[-1]:.4f}")
    return history


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--context-parallel", type=int, default=2)
    parser.add_argument("--tensor-parallel", type=int, default=1, choices=[1, 2])
    parser.add_argument("--cp-comm-type", default="a2a", choices=["a2a", "all_gather", "p2p"])
    parser.add_argument("--tokens", type=int, default=8192, help="in each micro-batch")
    parser.add_argument("--steps", type=int, default=20)
    return parser.parse_args(argv)


if __name__ == "__main__":
    arguments = parse()
    if not torch.accelerator.is_available():
        raise SystemExit("Megatron-Core needs an accelerator, and this machine shows none.")
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    train(arguments, torch.accelerator.current_accelerator())
    dist.destroy_process_group()
