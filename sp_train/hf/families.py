"""The model types that the test suite shows to be exact."""

from sp_train.hf.adapters import Adapter

LEAN = Adapter(lean=True)

FAMILIES: dict[str, Adapter] = {
    "llama": LEAN,
    "mistral": LEAN,
    "qwen2": LEAN,
    "qwen3": LEAN,
}
