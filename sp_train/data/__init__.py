"""From a data set as people have it to batches for the stock Trainer.

    processor = load_processor(model)                       # a processor, or a tokenizer for a text model
    data = prepare_data("chat.jsonl", processor, options)   # on every rank, before any weights load
    Trainer(..., train_dataset=data.dataset, data_collator=data.collator)

`prepare_data` takes one source or a list, and is also the check. It divides the rows among the ranks when
`torch.distributed` is up, raises `DataError` on all of them, and logs `data.summary` (a `str()` of one line).
`data.dataset` is map-style, with the same items and length on any number of ranks. With `options.streaming` it is
iterable, has no length (so the Trainer needs `max_steps`), and yields the same items in the same order each time.

A batch has `input_ids`, `labels` (unshifted), `attention_mask`, the processor's own keys and, when packed,
`position_ids` that restart with each sample. With `options.preference`, B items give 2B rows, the chosen ones first.
Importing this package does not import transformers.
"""

from sp_train.data.dataset import PreparedData, prepare_data
from sp_train.data.errors import DataError
from sp_train.data.options import DataOptions, add_data_arguments, data_options
from sp_train.data.processor import load_processor

__all__ = [
    "DataError",
    "DataOptions",
    "PreparedData",
    "add_data_arguments",
    "data_options",
    "load_processor",
    "prepare_data",
]
