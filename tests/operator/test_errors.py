"""A wrong argument on any one rank is an error on every rank, names the argument, and leaves the group usable."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import sp_train
from sp_train import SequenceParallelError

X = torch.zeros(2, 3, 4, 8)
WRONG = [
    ({"q": X[0]}, "q must be a tensor of shape"),
    ({"q": None}, "q must be a tensor"),
    ({"q": X.long()}, "q must be float16"),
    ({"k": X.double()}, "k must be of q's dtype"),
    ({"k": X[:1]}, "k must be of q's batch size"),
    ({"k": X[..., :4]}, "k must be as wide as q"),
    ({"k": X[:, :, :3], "v": X[:, :, :3]}, "k must be of a number of heads that divides"),
    ({"v": X[:, :2]}, "v must be of k's"),
    ({"v": X.to("meta")}, "v must be on cpu"),
    ({"strategy": "ulyses"}, "strategy='ulyses' is unknown. Did you mean 'ulysses'"),
    ({"causal": "yes"}, "causal=.* is not valid"),
    ({"window": 5}, "window=.* is not valid"),
    ({"window": (4, -1)}, "window=.* is not valid"),
    ({"scale": "0.5"}, "scale=.* is not valid"),
    ({"softcap": 0}, "softcap=.* is not valid"),
    ({"scale": float("nan")}, "scale=.* is not valid"),
    ({"dropout": 1.0}, "dropout=.* is not valid"),
    ({"head_degree": 3}, "head_degree must be a divisor"),
    ({"sinks": torch.zeros(3)}, r"sinks must be a floating-point tensor of shape \[4\]"),
    ({"alibi_slopes": [1.0] * 4}, "alibi_slopes must be"),
    ({"alibi_slopes": torch.ones(4, requires_grad=True)}, "alibi_slopes requires a gradient"),
    ({"attention_mask": torch.ones(2, 6)}, r"attention_mask must be of shape \[2, 3\]"),
    ({"attention_mask": torch.full((2, 3), -torch.inf)}, "attention_mask must be true or 1"),
    ({"attention_mask": torch.ones(2, 3, 6)}, "attention_mask must be a 2D or a 4D"),
    ({"attention_mask": torch.ones(2, 3, 3, 6)}, "attention_mask must be of shape"),
    ({"attention_mask": torch.ones(2, 1, 3, 3)}, "attention_mask"),
    ({"attention_mask": torch.ones(2, 1, 4, 6)}, "attention_mask"),
    ({"cu_seqlens": [0, 4, 2, 6]}, "cu_seqlens must be"),
    ({"cu_seqlens": torch.tensor([0.0, 6.0])}, "cu_seqlens must be"),
    ({"cu_seqlens": [0, 3]}, "cu_seqlens"),
    ({"cu_seqlens_k": [0, 6]}, "cu_seqlens_k needs a cu_seqlens"),
    ({"joint": (X, X)}, "joint must be a tuple"),
    ({"joint": (X, X[:, :, :2], X[:, :, :2])}, r"joint\[1\] must be of the sharded tensor's heads"),
    ({"joint_position": "back"}, "joint_position=.* is not valid"),
]
UNLIKE = [
    ({"causal": True}, "causal"),
    ({"strategy": "ring"}, "strategy"),
    ({"q": X[:1], "k": X[:1], "v": X[:1]}, "the batch size"),
    ({"v": X[..., :4]}, "the heads or width of k and v"),
    ({"q": X.clone().requires_grad_()}, "whether q, k and v require gradients"),
    ({"attention_mask": torch.ones(2, 3)}, "attention_mask"),
    ({"cu_seqlens": [0, 2, 6]}, "cu_seqlens"),
    ({"joint": (X, X, X)}, "joint"),
]


def check_errors():
    with pytest.raises(SequenceParallelError, match=r"sp_train\.enable"):
        sp_train.attention(X, X, X)
    sp_train.enable()
    right = {"q": X, "k": X, "v": X}
    for wrong, message in WRONG:
        for here in (True, dist.get_rank() == 1):
            with pytest.raises(SequenceParallelError, match=message):
                sp_train.attention(**right | (wrong if here else {}))
        with pytest.raises(ValueError, match=message):
            sp_train.attention(**right | wrong, equal_lengths=True)
    for unlike, name in UNLIKE:
        with pytest.raises(SequenceParallelError, match=f"ranks 0 and 1 differ in {name}"):
            sp_train.attention(**right | (unlike if dist.get_rank() == 1 else {}))
    numbers = {"window": [np.int64(2), None], "scale": np.float32(0.5), "softcap": 3, "head_degree": np.int32(2)}
    assert sp_train.attention(**right, **numbers).shape == X.shape


def test_errors_reach_every_rank(ranks):
    ranks(2, check_errors)
