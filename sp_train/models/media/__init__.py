"""Vision-language models: the tower's work is divided among the group, and so are its features."""
