"""The arguments of one call, and the checks that a rank can make alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from sp_train.arguments import ArgumentError, CuSeqlens, read_cu_seqlens, require
from sp_train.errors import suggest
from sp_train.layout.cost import STRATEGIES
from sp_train.validation import check_fields

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _builtin(value: object) -> object:
    """NumPy's numbers count as Python's, and a list as a tuple."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return tuple(value) if isinstance(value, list) else value


_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_builtin)]
_Count = Annotated[int, Field(ge=0), BeforeValidator(_builtin)]


@dataclass(frozen=True)
class AttentionOptions:
    """The arguments of `attention` that are not tensors."""

    strategy: str
    causal: bool
    kv_sharded: bool
    equal_lengths: bool
    window: Annotated[tuple[_Count | None, _Count | None], BeforeValidator(_builtin)] | None
    softcap: Annotated[_Number, Field(gt=0)] | None
    scale: _Number | None
    dropout: Annotated[_Number, Field(ge=0, lt=1)]
    deterministic: bool
    joint_position: Literal["front", "rear"]
    head_degree: _Count | None


class ShardSizes(NamedTuple):
    """The sizes that may differ from rank to rank."""

    queries: int
    keys: int
    mask_rows: int  # of a 4D mask


@dataclass(frozen=True)
class AttentionArguments:
    """What `attention` was given."""

    q: Tensor
    k: Tensor
    v: Tensor
    attention_mask: Tensor | None
    cu_seqlens: CuSeqlens | None
    cu_seqlens_k: CuSeqlens | None
    sinks: Tensor | None
    alibi_slopes: Tensor | None
    joint: tuple[Tensor, Tensor, Tensor] | None
    options: AttentionOptions

    @property
    def sizes(self) -> ShardSizes:
        mask = self.attention_mask
        return ShardSizes(self.q.shape[1], self.k.shape[1], mask.shape[2] if mask is not None and mask.ndim == 4 else 0)

    @property
    def joint_tokens(self) -> tuple[int, int]:
        """How many queries and keys every rank holds whole."""
        return (0, 0) if self.joint is None else (self.joint[0].shape[1], self.joint[1].shape[1])

    @property
    def needs_lengths(self) -> bool:
        """Against whole keys, a rank needs to know where its queries lie only if some score depends on that."""
        options = self.options
        by_position = options.window, self.cu_seqlens, self.alibi_slopes
        by_row = getattr(self.attention_mask, "ndim", None) == 4
        return bool(options.kv_sharded or options.causal or by_row or any(x is not None for x in by_position))

    def common(self) -> dict[str, Any]:
        """All that has to be the same on every rank, by the name that an error gives it."""
        differentiable = self.q, self.k, self.v, self.sinks, *(self.joint or ())
        plain = "strategy causal kv_sharded window softcap scale dropout joint_position head_degree"
        whole_keys = None if self.options.kv_sharded else self.k.shape[1]
        return {
            "the batch size, heads, width or dtype of q": (len(self.q), *self.q.shape[2:], self.q.dtype),
            "the heads or width of k and v": (*self.k.shape[2:], *self.v.shape[2:]),
            "the length of k, which kv_sharded=False says is whole": whole_keys,
            "whether q, k and v require gradients": torch.is_grad_enabled()
            and any(x is not None and x.requires_grad for x in differentiable),
            "attention_mask": None if (mask := self.attention_mask) is None else _mask_kind(mask),
            "cu_seqlens": read_cu_seqlens("cu_seqlens", self.cu_seqlens),
            "cu_seqlens_k": read_cu_seqlens("cu_seqlens_k", self.cu_seqlens_k),
            "sinks": self.sinks is None,
            "alibi_slopes": self.alibi_slopes is None,
            "joint": self.joint_tokens,
            **{name: getattr(self.options, name) for name in plain.split()},
        }

    def check(self, size: int) -> None:
        self._check_options(size)
        self._check_qkv(("q", "k", "v"), (self.q, self.k, self.v))
        if self.joint is not None:
            self._check_joint(self.joint)
        if self.attention_mask is not None:
            self._check_mask(self.attention_mask)
        batch, _, heads, _ = self.q.shape
        for name, shapes in ("sinks", [(heads,)]), ("alibi_slopes", [(heads,), (batch, heads)]):
            if (x := getattr(self, name)) is not None:
                wanted = f"a floating-point tensor of shape {' or '.join(str(list(shape)) for shape in shapes)}"
                require(isinstance(x, Tensor) and x.shape in shapes and x.is_floating_point(), name, x, wanted)
                require(x.device == self.q.device, name, x, f"on {self.q.device}, as q is")
        for name in ("attention_mask", "alibi_slopes"):
            if getattr(getattr(self, name), "requires_grad", False) and torch.is_grad_enabled():
                raise ArgumentError(f"{name} requires a gradient, but attention computes none for it. Detach it.")

    def _check_options(self, size: int) -> None:
        check_fields(self.options, error=ArgumentError)
        strategy, degree = self.options.strategy, self.options.head_degree
        if strategy not in STRATEGIES:
            raise ArgumentError(f"strategy={strategy!r} is unknown.{suggest(strategy, STRATEGIES)}")
        divides = degree is None or (degree > 0 and size % degree == 0)
        require(divides, "head_degree", degree, f"a divisor of the group's {size} ranks")
        cu_q, cu_k = (read_cu_seqlens(name, getattr(self, name)) for name in ("cu_seqlens", "cu_seqlens_k"))
        if cu_k is not None and (cu_q is None or len(cu_q) != len(cu_k)):
            raise ArgumentError("cu_seqlens_k needs a cu_seqlens with as many entries: the samples come in pairs.")

    def _check_qkv(self, names: Sequence[str], tensors: Sequence[Tensor]) -> None:
        for name, x in zip(names, tensors, strict=True):
            shaped = isinstance(x, Tensor) and x.ndim == 4 and 0 not in x.shape[2:]
            require(shaped, name, x, "a tensor of shape [batch, tokens, heads, dim]")
            require(x.dtype in FLOATS, name, x, "float16, bfloat16, float32 or float64")
            require(x.device == self.q.device, name, x, f"on {self.q.device}, as q is")
            autocast = torch.is_autocast_enabled(x.device.type) and torch.float64 not in (x.dtype, self.q.dtype)
            require(x.dtype == self.q.dtype or autocast, name, x, f"of q's dtype, {self.q.dtype}")
            require(len(x) == len(self.q), name, x, f"of q's batch size, {len(self.q)}")
        q, k, v = tensors
        require(k.shape[3] == q.shape[3], names[1], k, f"as wide as q, {q.shape[3]}")
        require(q.shape[2] % k.shape[2] == 0, names[1], k, f"of a number of heads that divides q's {q.shape[2]}")
        require(v.shape[:3] == k.shape[:3], names[2], v, f"of k's batch size, tokens and heads, {list(k.shape[:3])}")

    def _check_joint(self, joint: Sequence[Tensor]) -> None:
        require(isinstance(joint, tuple | list) and len(joint) == 3, "joint", joint, "a tuple (q, k, v)")
        names = [f"joint[{index}]" for index in range(3)]
        self._check_qkv(names, joint)
        for name, x, sharded in zip(names, joint, (self.q, self.k, self.v), strict=True):
            wanted = f"of the sharded tensor's heads and width, {list(sharded.shape[2:])}"
            require(x.shape[2:] == sharded.shape[2:], name, x, wanted)

    def _check_mask(self, mask: Tensor) -> None:
        name, (batch, _, heads, _), keys = "attention_mask", self.q.shape, self.k.shape[1]
        require(isinstance(mask, Tensor) and mask.ndim in (2, 4), name, mask, "a 2D or a 4D tensor")
        if mask.ndim == 4:
            fits = len(mask) in (1, batch) and mask.shape[1] in (1, heads)
            require(fits, name, mask, f"of shape [{batch} or 1, {heads} or 1, queries or 1, all keys]")
            require(mask.device == self.q.device, name, mask, f"on {self.q.device}, as q is")
            return
        widths = sorted({keys, keys + self.joint_tokens[1]})
        wanted = f"of shape [{batch}, {' or '.join(map(str, widths))}], an entry for each of this rank's keys"
        require(len(mask) == batch and mask.shape[1] in widths, name, mask, wanted)
        binary = mask.dtype == torch.bool or bool(((mask == 0) | (mask == 1)).all())
        require(binary, name, mask, "true or 1 for a token and false or 0 for padding. An additive mask is 4D")


def _mask_kind(mask: Tensor) -> tuple:
    return () if mask.ndim == 2 else (*mask.shape[:2], mask.shape[3], mask.dtype)
