"""Attention to the keys that an indexer picks, as in Qwen4, DeepSeek-V3.2 and GLM's DSA models."""
