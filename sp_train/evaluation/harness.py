"""A parallelized model for EleutherAI's lm-evaluation-harness. It needs `pip install lm_eval`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sp_train.batch.unpadded import IGNORED
from sp_train.comm.failures import on_every_rank
from sp_train.comm.groups import current_group
from sp_train.compat.patching import require_names
from sp_train.errors import SequenceParallelError
from sp_train.models.generation.generate import gathers_weights
from sp_train.models.loss.language_model import PER_TOKEN_FN

Request = tuple[Any, list[int], list[int]]  # its texts, and the tokens of its context and of its continuation

require_names(HFLM, "_loglikelihood_tokens")  # or the harness would quietly go back to whole logits


class ShardedLM(HFLM):
    """Every rank runs the harness on all documents, and the groups share out its requests.

    Log-likelihoods are computed by tiles, with no whole logits, and a context that a batch repeats is run once.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        if current_group().count > 1 and gathers_weights(model):
            raise SequenceParallelError(
                "Under ZeRO-3 or FSDP, groups with unequal requests would wait for each other. Load the model without "
                "the engine, or let size be the number of ranks."
            )
        super().__init__(model, **options)

    def _loglikelihood_tokens(self, requests: list[Request], *_: Any, **__: Any) -> list[tuple[float, bool]]:
        size = int(self.batch_size)
        batches = [requests[start : start + size] for start in range(0, len(requests), size)]
        results = _shared_out(lambda own: [self._score(batch) for batch in own], batches)
        return [*itertools.chain(*results)]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        quiet = disable_tqdm or torch.distributed.get_rank() > 0
        return _shared_out(lambda own: HFLM.generate_until(self, list(own), quiet), requests)

    @torch.no_grad()
    def _score(self, batch: Sequence[Request]) -> list[tuple[float, bool]]:
        """Each continuation's log-likelihood, and whether it is the greedy one. Long contexts lose their start."""
        rows = [torch.tensor(context + continuation)[-self.max_length - 1 :] for _, context, continuation in batch]
        targets = [row[1:].clone() for row in rows]
        for own, (*_, continuation) in zip(targets, batch, strict=True):
            own[: -len(continuation)] = IGNORED
        inputs = {
            "input_ids": pad_sequence([row[:-1] for row in rows], batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(own) for own in targets], batch_first=True),
            "shift_labels": pad_sequence(targets, batch_first=True, padding_value=IGNORED),
        }
        inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        sums = self.model(**inputs, **{PER_TOKEN_FN: _logprob_and_miss}).logits.sum(1)
        return [(logprob, misses == 0) for logprob, misses in sums.tolist()]


def _logprob_and_miss(logits: Tensor, targets: Tensor) -> Tensor:
    logprobs = -nn.functional.cross_entropy(logits, targets, reduction="none")
    return torch.stack([logprobs, (logits.argmax(-1) != targets).to(logprobs)], 1)


def _shared_out(work: Callable[[Sequence[Any]], list[Any]], items: Sequence[Any]) -> list[Any]:
    """Each group does an unbroken run of the `items`, and every rank gets all the results."""
    group = current_group()
    first, end = (len(items) * index // group.count for index in (group.index, group.index + 1))
    own = work(items[first:end]) if first < end else []
    return [*itertools.chain(*on_every_rank(lambda: own, group.across))]
