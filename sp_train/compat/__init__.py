"""Patching, and other libraries' private names. It imports nothing else of sp_train."""
