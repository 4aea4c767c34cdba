"""A hand-written training loop under DeepSpeed, DDP or FSDP2. The three lines that mention sp_train are all it takes.

torchrun --nproc-per-node 2 recipes/own_loop.py --model HuggingFaceTB/SmolLM2-135M-Instruct --text README.md
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import sp_train


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, required=True, help="a plain text file to train on")
    parser.add_argument("--engine", choices=["ddp", "fsdp", "deepspeed"], default="ddp")
    parser.add_argument("--size", type=int, default=2, help="ranks that share each sequence")
    parser.add_argument("--tokens", type=int, default=512, help="in each sequence")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args(argv)

    sp_train.enable(size=args.size)
    model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="sp_auto", dtype=torch.float32)
    model = sp_train.parallelize(model)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model.to(device).train().gradient_checkpointing_enable()

    if args.engine == "fsdp":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.get_decoder().layers, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    backward, step = torch.Tensor.backward, optimizer.step
    if args.engine == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif args.engine == "deepspeed":
        import deepspeed

        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
        model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        backward, step = model.backward, model.step

    ids = AutoTokenizer.from_pretrained(args.model)(
        args.text.read_text(encoding="utf-8"), return_tensors="pt"
    ).input_ids
    sequences = ids[0].split(args.tokens)
    sampler = sp_train.group_sampler(sequences)
    losses = []
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for batch in DataLoader(sequences, sampler=sampler):  # whole sequences: nothing is sliced, padded or shifted
            loss = model(input_ids=batch.to(device), labels=batch.to(device)).loss
            backward(loss)
            step()
            model.zero_grad()
            losses.append(loss.item())
            if dist.get_rank() == 0:
                print(f"step {len(losses)}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
