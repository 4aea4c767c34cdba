"""The private names of autograd that the operator and the Megatron attention rely on."""

import torch
from torch import Tensor
from torch.autograd.graph import Node


def next_node_number() -> int:
    """Autograd numbers its nodes in the order of their making. This is the number that the next one gets."""
    return torch._C._autograd._get_sequence_nr()


def running_node() -> tuple[Node, int] | None:
    """The node whose backward is running, and its number."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node, node._sequence_nr())


def version_of(tensor: Tensor) -> int:
    """Rises whenever the tensor is changed in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version
