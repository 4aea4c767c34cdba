"""Attention across the ranks of a group, written once against the kernel contract."""
