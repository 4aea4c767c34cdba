"""The stages of `models/forward.py` around the backbone: from the whole batch to a rank's tokens, and back."""
