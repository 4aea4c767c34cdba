"""Times forward plus backward of each kernel that runs here, beside PyTorch's `scaled_dot_product_attention`."""

import argparse
import time
from functools import partial
from itertools import accumulate

import torch
from torch.nn.functional import scaled_dot_product_attention

from sp_train.comm.device import current_device, synchronize
from sp_train.kernels import Scores
from sp_train.kernels.select import FUSED, KERNELS
from sp_train.layout.segments import Segments


def masks(tokens):
    documents = tuple(accumulate([tokens // 64, tokens // 32, tokens // 16, tokens // 64] * 8, initial=0))
    return {
        "causal": Segments((0, tokens), (0, tokens), None, 0),
        "causal, last quarter": Segments((0, tokens // 4), (0, tokens), None, 0),
        "full, a quarter": Segments((0, tokens // 4), (0, tokens)),
        "32 documents": Segments(documents, documents, None, 0),
        "window of 1/16": Segments((0, tokens), (0, tokens), tokens // 16 - 1, 0),
    }


def run_kernel(kernel, q, k, v, segments):
    scores = Scores(q.shape[2] ** -0.5)
    out, lse = kernel.forward(q, k, v, segments, scores)
    kernel.backward(q, q, k, v, out.to(q.dtype), lse, segments, scores)


def run_sdpa(q, k, v, segments):
    for rows, keys in segments.spans():
        inputs = [x.transpose(0, 1)[None].requires_grad_() for x in (q[rows], k[keys], v[keys])]
        out = scaled_dot_product_attention(*inputs, is_causal=segments.right == 0, enable_gqa=True)
        torch.autograd.grad(out, inputs, inputs[0])


def milliseconds(function, *args, clock):
    synchronize()
    start = clock()
    function(*args)
    synchronize()
    return (clock() - start) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"tokens": 8192, "heads": 4, "kv-heads": 1, "dim": 64, "repeats": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    device = current_device()
    # On a CPU: one thread, and its own time, so that other processes matter less.
    dtype, clock = (torch.float32, time.process_time) if device.type == "cpu" else (torch.bfloat16, time.perf_counter)
    torch.set_num_threads(1)
    print(f"{device}, {dtype}, torch {torch.__version__}, {vars(args)}. Best time in ms (first call).")
    for mask, segments in masks(args.tokens).items():
        sizes = (segments.cu_q[-1], args.heads), *[(segments.cu_k[-1], args.kv_heads)] * 2
        q, k, v = (torch.randn(*size, args.dim, dtype=dtype, device=device) for size in sizes)
        usable = [name for name in FUSED[device.type] if not KERNELS[name].refuses(q, v, Scores(1.0))]
        runs = {name: partial(run_kernel, KERNELS[name]) for name in usable}
        if segments.left is None and (segments.right is None or segments.cu_q == segments.cu_k):
            runs["sdpa"] = run_sdpa  # it needs a dense mask for the others
        times = {name: [] for name in runs}
        for _ in range(args.repeats):
            for name, run in runs.items():
                times[name].append(milliseconds(run, q, k, v, segments, clock=clock))
        print(f"{mask:22}", *(f"{name} {min(ms):.1f} ({ms[0]:.0f}) " for name, ms in times.items()), flush=True)


if __name__ == "__main__":
    main()
