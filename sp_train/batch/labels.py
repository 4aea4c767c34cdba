"""Shares a batch's labelled tokens evenly among the ranks, wherever in the sequence they lie."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sp_train.batch.partition import Assembly, Partition
from sp_train.batch.unpadded import IGNORED


@dataclass(frozen=True)
class LabelShares:
    """An *entry* is a position and a target. Rows that share a token and label it alike share the entry too."""

    partition: Partition
    positions: tuple[Tensor, ...]  # of each rank's entries
    targets: Tensor  # of this rank's
    weights: Tensor  # how many of the batch's labels each of this rank's stands for
    entry: Tensor  # of each label, with the ranks' entries numbered end to end
    flat_index: Tensor  # of each label

    @classmethod
    def of(cls, partition: Partition, targets: Tensor) -> "LabelShares":
        """`targets` `[batch, tokens]` holds what each token predicts, or `IGNORED`."""
        targets, group = partition.unpadded.pick(targets), partition.group
        labelled = targets != IGNORED
        ids = int(targets.max()) + 1 if labelled.any() else 1
        # In the order in which the ranks hold the tokens, so that only a rank's surplus moves.
        held = torch.cat(partition.placement.owned)
        pairs = held.argsort()[partition.positions[labelled]] * ids + targets[labelled]
        entries, entry, weights = pairs.unique(return_inverse=True, return_counts=True)
        own_entries, own_weights = (values.tensor_split(group.size)[group.rank] for values in (entries, weights))
        positions = held[entries // ids].tensor_split(group.size)
        return cls(partition, positions, own_entries % ids, own_weights, entry, partition.unpadded.flat_index[labelled])

    def collect(self, values: Tensor) -> Tensor:
        """From a value for each of this rank's entries to `[batch, tokens, ...]`, with zeros where no label is."""
        return self._assembly(values, self.partition.group)

    @cached_property
    def _assembly(self) -> Assembly:
        counts = [len(positions) for positions in self.positions]
        held = torch.arange(sum(counts)).split(counts)
        return Assembly(held, self.entry, self.flat_index, self.partition.unpadded.shape)
