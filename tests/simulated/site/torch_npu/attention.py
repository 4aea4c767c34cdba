"""Ascend's attention operators at any length. The strict emulator is dense, so long calls go to the CPU's kernel."""

import torch

from tests.support.npu_operators import Operators

MOST_DENSE_PAIRS = 2**22


def cpu_call(scale, actual_seq_qlen, actual_seq_kvlen, sparse_mode, pre_tockens, next_tockens, **_):
    from sp_train.kernels.contract import Scores
    from sp_train.kernels.select import KERNELS
    from sp_train.layout.segments import Segments

    band = {0: (None, None), 3: (None, 0), 4: (pre_tockens, next_tockens)}[sparse_mode]
    return KERNELS["torch_cpu"], Segments((0, *actual_seq_qlen), (0, *actual_seq_kvlen), *band), Scores(scale)


class LongOperators(Operators):
    def npu_fusion_attention(self, query, key, value, **call):
        if len(query) * len(key) <= MOST_DENSE_PAIRS:
            return super().npu_fusion_attention(query, key, value, **call)
        kernel, segments, scores = cpu_call(**call)
        out, lse = kernel.forward(query, key, value, segments, scores)
        peak = lse[..., None].repeat(1, 1, 8)
        return out.to(query.dtype), peak, torch.ones_like(peak), query.new_empty(0), 0, 0, 0

    def npu_fusion_attention_grad(self, query, key, value, dy, **call):
        if len(query) * len(key) <= MOST_DENSE_PAIRS:
            return super().npu_fusion_attention_grad(query, key, value, dy, **call)
        kernel, segments, scores = cpu_call(call["scale_value"], **call)
        lse = call["softmax_max"][..., 0] + call["softmax_sum"][..., 0].log()
        gradients = kernel.backward(dy, query, key, value, call["attention_in"], lse, segments, scores)
        return *(x.to(query.dtype) for x in gradients), query.new_empty(0), query.new_empty(0)
