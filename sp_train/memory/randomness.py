"""The random state of the host and one device: to replay it, or to step aside from it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class RandomState:
    """A snapshot, taken when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._host = device, torch.get_rng_state()
        self._own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        if self._own is not None:
            torch.get_device_module(self._device).set_rng_state(self._own, self._device)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        present = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            present.restore()


@contextmanager
def own_randomness(device: torch.device, stream: int) -> Iterator[None]:
    """Inside, ranks that were seeded alike draw different numbers. Afterwards they are in step again."""
    seed = hash((int(torch.randint(2**62, (), device="cpu")), stream)) % 2**63
    with RandomState(device).replayed():
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield
