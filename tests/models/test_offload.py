"""The order of an offload's copies and waits, on a stand-in for an accelerator's streams."""

import weakref
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from sp_train.memory import offload
from sp_train.memory.offload import HostStores


class Streams(TorchDispatchMode):
    """Logs each wait, and each copy with its stream. Events are numbered as they are made."""

    def __init__(self):
        super().__init__()
        self.log, self.current, self.events = [], "compute", count()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default:
            assert args[2], "a blocking copy"
            self.log.append(f"{self.current}: copy {args[0].numel()}")
        elif func is torch.ops.aten.empty.memory_format:
            assert self.current == "compute"
        return func(*args, **kwargs or {})

    def named(self, name):
        return SimpleNamespace(name=name, wait_stream=lambda other: self.log.append(f"{name}: after {other.name}"))

    def current_stream(self, device):
        return self.named(self.current)

    @contextmanager
    def stream(self, stream):
        self.current = stream.name
        yield
        self.current = "compute"

    def Event(self):
        number = next(self.events)
        return SimpleNamespace(
            record=lambda stream: self.log.append(f"{stream.name}: event {number}"),
            wait=lambda stream: self.log.append(f"{stream.name}: after event {number}"),
        )


@pytest.fixture
def streams(monkeypatch):
    streams = Streams()
    monkeypatch.setattr(offload, "_stream_module", lambda _: streams)
    monkeypatch.setattr(offload, "_copy_stream", lambda _: streams.named("side"))
    with streams:
        yield streams


def copy(event, *sizes):
    return ["side: after compute", *(f"side: copy {size}" for size in sizes), f"side: event {event}"]


def test_copies_run_beside_the_layers_and_backward_fetches_one_layer_ahead(streams):
    stores, entries = HostStores(), []
    for size in (1, 2, 3):
        store = stores.next(prefetch_on_read=True)
        entries.append(store.put(torch.arange(size)))
        streams.log.append("layer")
        store.settle()
    assert streams.log == [
        line for layer in range(3) for line in (*copy(layer, layer + 1), "layer", f"compute: after event {layer}")
    ]

    streams.log.clear()
    for size in (3, 2, 1):
        assert entries.pop().get().tolist() == list(range(size))
        streams.log.append("layer")
    assert streams.log == [
        *(*copy(3, 3), "compute: after event 3", *copy(4, 2), "layer"),
        *("compute: after event 4", *copy(5, 1), "layer"),
        *("compute: after event 5", "layer"),
    ]


def test_a_tensor_is_held_until_its_copy_is_waited_for_and_goes_in_pieces(streams, monkeypatch):
    monkeypatch.setattr(offload, "PIECE_BYTES", 16)
    store, x = HostStores().next(prefetch_on_read=True), torch.arange(10.0).view(2, 5)
    entry, storage = store.put(x), weakref.ref(x.untyped_storage())
    del x
    assert streams.log == copy(0, 4, 4, 2)
    assert storage() is not None
    store.settle()
    assert storage() is None

    entry.prefetch()
    del entry  # never read: its memory is not handed out again before the copy is over
    assert streams.log[-1] == "compute: after event 1"


def test_a_retained_graph_fetches_again():
    stores, x = HostStores(), torch.randn(5, requires_grad=True)
    y = x
    for _ in range(3):
        store = stores.next(prefetch_on_read=True)
        with store.saving():
            y = checkpoint(torch.sin, y, use_reentrant=False)
        store.settle()
    wanted = torch.autograd.grad(x.sin().sin().sin().sum(), x)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True), wanted)
