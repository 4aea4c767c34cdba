"""Keeps what a layer saves for backward in pinned host memory. The copies run on a stream of their own.

    forward of layer i      its tensors go to the host, and `settle` lets go of them at the layer's end
    backward of layer i     waits for its tensors, and starts to fetch those of layer i - 1

All device memory is allocated and freed on the compute stream, so the allocator can reuse it at once.
"""

import weakref
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

# Torch rounds each pinned block up to a power of two, so that 4.1 GiB in one piece would take 8.
PIECE_BYTES = 2**27
WITHOUT_STREAMS = ("cpu", "meta")


class Offloaded:
    """One tensor, on the host."""

    def __init__(self, x: Tensor, store: "HostStore") -> None:
        self._store, self._shape, self._dtype, self._device = store, x.shape, x.dtype, x.device
        self._source: Tensor | None = x.detach().reshape(-1)
        self._fetched: Tensor | None = None
        pieces, pinned = self._source.split(PIECE_BYTES // x.element_size()), x.device.type not in WITHOUT_STREAMS
        self._pieces = [torch.empty(len(piece), dtype=x.dtype, device="cpu", pin_memory=pinned) for piece in pieces]
        self._copied = _start_copy(self._pieces, pieces, x.device)

    def settle(self) -> None:
        _wait(self._copied, self._device)
        self._source = None

    def prefetch(self) -> None:
        if self._fetched is None:
            self._fetched = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            targets = self._fetched.view(-1).split([len(piece) for piece in self._pieces])
            self._copied = _start_copy(targets, self._pieces, self._device)
            # Backward may end before it is read, and its memory must not be reused while the copy runs.
            self._arrive = weakref.finalize(self, _wait, self._copied, self._device)

    def get(self) -> Tensor:
        self._store.prefetch()
        self.prefetch()  # again, if the graph was retained
        self._arrive()
        self._store.was_read()
        fetched, self._fetched = self._fetched, None
        assert fetched is not None
        return fetched


class HostStore:
    """The tensors of one run of one layer. They live as long as whoever is handed them keeps them."""

    def __init__(self, earlier: "HostStore | None", prefetch_on_read: bool) -> None:
        self._earlier, self._prefetch_on_read = earlier, prefetch_on_read
        self._entries: list[weakref.ref[Offloaded]] = []
        self._fetching = False

    def put(self, x: Tensor) -> Offloaded:
        entry = Offloaded(x, self)
        self._entries.append(weakref.ref(entry))
        return entry

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        """Inside, whatever autograd saves is put here."""
        return torch.autograd.graph.saved_tensors_hooks(self.put, Offloaded.get)

    def settle(self) -> None:
        """Has the compute stream wait for the copies, after which the device's tensors may be freed."""
        for entry in self._alive():
            entry.settle()

    def prefetch(self) -> None:
        if not self._fetching:
            self._fetching = True
            for entry in self._alive():
                entry.prefetch()

    def was_read(self) -> None:
        if self._prefetch_on_read:
            self.prefetch_earlier()

    def prefetch_earlier(self) -> None:
        """Starts to fetch what the next layer of backward needs."""
        if self._earlier:
            self._earlier.prefetch()

    def _alive(self) -> list[Offloaded]:
        return [entry for reference in self._entries if (entry := reference()) is not None]


class HostStores:
    """The stores of one forward, each linked to the one before."""

    def __init__(self) -> None:
        self._latest: HostStore | None = None

    def next(self, prefetch_on_read: bool) -> HostStore:
        """Without `prefetch_on_read`, the layer says when to prefetch, such as after its own peak of memory."""
        self._latest = HostStore(self._latest, prefetch_on_read)
        return self._latest


def _start_copy(targets: Sequence[Tensor], sources: Sequence[Tensor], device: torch.device) -> Any:
    """Copies once the compute stream has come this far. Returns the event of the end."""
    module, stream = _stream_module(device), _copy_stream(device)
    stream.wait_stream(module.current_stream(device))
    with module.stream(stream):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)
        done = module.Event()
        done.record(stream)
    return done


def _wait(event: Any, device: torch.device) -> None:
    """The compute stream waits. The host does not."""
    event.wait(_stream_module(device).current_stream(device))


def _stream_module(device: torch.device) -> ModuleType:
    return torch.cpu if device.type in WITHOUT_STREAMS else torch.get_device_module(device)  # whose streams do nothing


@cache
def _copy_stream(device: torch.device) -> Any:
    return _stream_module(device).Stream(device)
