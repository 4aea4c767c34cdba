"""The benchmark's row on the setting `compile`."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from sp_train.kernels.fused import set_compile

from .comparing import agreement, record, step, timed, with_peers
from .contenders import OURS, Contender, ours
from .workloads import llama, text

EAGER = "sp_train, compile off"
SHORT = 256  # tokens of a document


@dataclass
class Switched(Contender):
    """The setting holds for a whole process, and the contenders take turns in one."""

    compiles: bool

    def step(self):
        set_compile(self.compiles)
        return super().step()


def compiled(setup):
    vocabulary, config = setup.scale.vocabulary, llama(setup.scale)

    half, length = replace(setup, dtype=torch.bfloat16), min(SHORT, setup.scale.tokens)
    batch = text([setup.tokens], vocabulary)
    del batch["attention_mask"]
    batch["position_ids"] = torch.arange(setup.tokens)[None] % length
    contenders = {name: Switched(**vars(ours(half, config, batch)), compiles=name == OURS) for name in (OURS, EAGER)}
    yield _race("compile", f"Packed documents of {length} tokens in bf16, compiled against eager", half, contenders)

    contenders = with_peers(setup, config, text([setup.tokens], vocabulary))
    contenders[OURS] = Switched(**vars(contenders[OURS]), compiles=True)
    yield _race("compile-document", "One document, compiled", setup, contenders)
    set_compile(False)


def _race(key, label, setup, contenders):
    results = {}
    for name, contender in contenders.items():  # this also compiles
        record(results, name, contender)
    steps = {name: partial(step, contender) for name, contender in contenders.items()}
    return timed(key, label, setup, steps, agreement(setup, results))
