"""The random state of the host and one device: to go back to it, or to step aside from it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch.utils.checkpoint import get_device_states, set_device_states


class RandomState:
    """A snapshot, taken when it is made, as a checkpoint takes it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._host = device, torch.get_rng_state()
        self._own = get_device_states(torch.empty(0, device=device))

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        set_device_states(*self._own, device_type=self._device.type)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        with _forked(self._device):
            self.restore()
            yield


@contextmanager
def own_randomness(device: torch.device, stream: int) -> Iterator[None]:
    """Inside, ranks that were seeded alike draw different numbers. Afterwards they are in step again."""
    seed = hash((int(torch.randint(2**62, (), device="cpu")), stream)) % 2**63
    with _forked(device):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield


def _forked(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
