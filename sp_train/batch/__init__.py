"""From a whole batch to the tokens and media of each rank. It needs only torch."""
