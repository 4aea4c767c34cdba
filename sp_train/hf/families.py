"""The model types that the test suite shows to be exact."""

from sp_train.hf.adapters import Adapter
from sp_train.hf.vision.adapters import VISION_FAMILIES
from sp_train.hf.recurrent import DELTA_NETS

LEAN = Adapter(lean=True)
HYBRID = Adapter(lean=True, mixers=DELTA_NETS)

FAMILIES: dict[str, Adapter] = {
    "llama": LEAN,
    "mistral": LEAN,
    "qwen2": LEAN,
    "qwen3": LEAN,
    "qwen3_5_moe_text": HYBRID,
    "qwen3_5_text": HYBRID,
    "qwen3_next": HYBRID,
    **VISION_FAMILIES,
}
