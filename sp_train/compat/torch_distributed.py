"""What torch.distributed knows about this rank's collectives, whoever started them. None of it waits for the device."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from sp_train.compat.patching import patch

RECORDED = ("gloo", "nccl")  # the back ends that write to PyTorch's flight recorder


@dataclass(frozen=True)
class Operation:
    """A call that this rank has started, and that has not finished."""

    name: str
    ranks: tuple[int, ...]  # that take part, or might
    communicator: str = ""
    number: int | None = None  # among the communicator's collectives. A send or a receive has none.
    certain: bool = True  # False for a back end that only counts its calls, so that this one may have finished


def calls_started() -> dict[str, int]:
    """How many calls this rank has started in each process group. It reads one counter of each."""
    groups: list[Any] = list(_process_groups())
    return {group.group_name: group._get_sequence_number_for_group() for group in groups}


def unfinished() -> tuple[list[Operation], dict[str, int]]:
    """The oldest unfinished operation of each communicator, and the number of each one's latest collective."""
    groups = {str(group.group_name): group for group in _process_groups()}
    members = {name: tuple(dist.get_process_group_ranks(group)) for name, group in groups.items()}
    oldest: dict[str, Operation] = {}
    latest: dict[str, int] = {}
    for entry in _recorded():
        group, (backend, _, name) = entry["process_group"][0], entry["profiling_name"].partition(":")
        communicator, number = f"{group}/{backend}", None if entry["is_p2p"] else entry["collective_seq_id"]
        latest[communicator] = entry["collective_seq_id"]
        if not entry["retired"] and entry["state"] != "completed" and group in groups:
            oldest.setdefault(communicator, Operation(name.strip("_"), members[group], communicator, number))
        elif communicator in oldest and oldest[communicator].number is None:
            del oldest[communicator]  # NCCL retires a batch of sends and receives, and not each of them
    for name, number in calls_started().items():
        if number and not any(backend in dist.get_backend_config(groups[name]) for backend in RECORDED):
            oldest[name] = Operation("a collective", members[name], name, number, certain=False)
    return list(oldest.values()), latest


def blocked_in(innermost: FrameType) -> Operation | None:
    """The call that a thread stands in, for those that the recorder misses: gloo's receives, and making a group."""
    name = innermost.f_code.co_name
    if innermost.f_globals is globals():
        name = "a send or receive"
    elif innermost.f_globals is not vars(distributed_c10d) or name == "destroy_process_group":
        return None
    return Operation(name.strip("_"), tuple(range(dist.get_world_size())))


def replace_errors(explain: Callable[[], Exception | None]) -> None:
    """Until `disable`, a collective that fails raises what `explain` returns, if anything."""

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            from_gloo = type(error) is RuntimeError and "gloo" in str(error)
            if (from_gloo or isinstance(error, dist.DistError)) and (explained := explain()):
                raise explained from error
            raise

    patch(dist.Work, "wait", around)
    patch(torch.autograd, "backward", around)  # DDP waits for its gradients in C++


def _process_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def _recorded() -> Iterator[dict[str, Any]]:
    bindings = torch._C._distributed_c10d
    dumps = [bindings._dump_fr_trace_json]  # type: ignore[attr-defined]
    if dist.is_nccl_available():
        dumps.append(bindings._dump_nccl_trace_json)  # type: ignore[attr-defined]
    for dump in dumps:
        yield from json.loads(dump()).get("entries", ())
