"""The sequence-parallel groups: runs of neighbouring ranks, so that a group stays inside a node where it can."""

from dataclasses import dataclass
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch.distributed as dist

from sp_train.comm.device import device_type, total_memory
from sp_train.comm.failures import on_every_rank
from sp_train.comm.launch import node_of_each_rank
from sp_train.errors import SequenceParallelError


@dataclass(frozen=True)
class Group:
    """The ranks that act as one device. All layouts share its one communicator, so a layout is free to change."""

    handle: dist.ProcessGroup | None = None
    rank: int = 0
    nodes: tuple[int, ...] = (0,)  # of each rank
    index: int = 0  # which of the job's groups this is: the rank that the one big device would have
    count: int = 1  # how many groups the job has
    across: dist.ProcessGroup | None = None  # the ranks that have this `rank` in their groups, in the groups' order
    device_memory: int = 0  # bytes of the job's smallest device, alike on all ranks. 0 on a CPU, or where not known

    @property
    def size(self) -> int:
        return len(self.nodes)

    @classmethod
    def of(cls, handle: dist.ProcessGroup) -> "Group":
        """Wraps a process group that someone else has made. The first time, its ranks tell each other their nodes."""
        if handle not in _nodes:
            _nodes[handle] = tuple(node_of_each_rank(handle))
        return cls(handle, dist.get_rank(handle), _nodes[handle])

    def __deepcopy__(self, memo: dict) -> "Group":
        return self  # a copy of a model talks to the same ranks


# Communicators are expensive, so each size is built once for as long as the default process group lives.
_built: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, float], Group]] = WeakKeyDictionary()
_nodes: WeakKeyDictionary[dist.ProcessGroup, tuple[int, ...]] = WeakKeyDictionary()
_current: Group | None = None


def build_group(size: int, timeout: float) -> Group:
    """This rank's group of `size`, which divides the world. Every rank of the world must call it."""
    assert dist.group.WORLD is not None
    built = _built.setdefault(dist.group.WORLD, {})
    if (size, timeout) not in built:
        index, rank = divmod(dist.get_rank(), size)
        handle, _ = dist.new_subgroups(size, timeout=timedelta(seconds=timeout))
        columns = [list(range(first, dist.get_world_size(), size)) for first in range(size)]
        across, _ = dist.new_subgroups_by_enumeration(columns, timeout=timedelta(seconds=timeout))
        assert isinstance(across, dist.ProcessGroup)
        nodes = _nodes[handle] = tuple(node_of_each_rank()[index * size : (index + 1) * size])
        memory = 0 if device_type() == "cpu" else min(on_every_rank(total_memory))
        built[size, timeout] = Group(handle, rank, nodes, index, dist.get_world_size() // size, across, memory)
    return built[size, timeout]


def set_current_group(group: Group | None) -> None:
    global _current
    _current = group


def current_group() -> Group:
    """The group that `sp_train.enable` built."""
    if _current is None:
        raise SequenceParallelError("sp_train is not enabled. Call sp_train.enable(size=...) on every rank first.")
    return _current


def resolve_group(group: "Group | dist.ProcessGroup | None") -> Group:
    """What a `group=` argument means."""
    if group is None:
        return current_group()
    return group if isinstance(group, Group) else Group.of(group)


def rank_and_size(group: "Group | dist.ProcessGroup | None") -> tuple[int, int]:
    """Of a `group=` argument. Unlike `resolve_group`, it never communicates, so a rank may call it alone."""
    if isinstance(group, dist.ProcessGroup):
        return dist.get_rank(group), dist.get_world_size(group)
    ranks = resolve_group(group)
    return ranks.rank, ranks.size
