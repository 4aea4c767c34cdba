"""Limits far above any real row. Past them, a row is refused before it costs minutes or all of the memory."""

MAX_ROW_CHARACTERS = 2**27  # one JSON row, with its data URLs
MAX_TEXT_CHARACTERS = 2**24  # what is tokenized of one row: about 4 million tokens
MAX_NESTING = 64
MAX_PIXELS = 150_000_000  # one image or frame
MAX_DOWNLOAD_BYTES = 2**30
DOWNLOAD_TIMEOUT_SECONDS = 30
