"""Writes the quickstart's conversations, each about two real photographs:  quickstart_data.py FOLDER

The photographs ship with scikit-image. The descriptions are model-written.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image
from skimage import data

PHOTOGRAPHS = {
    "astronaut": "an astronaut in an orange suit",  # NASA, public domain
    "camera": "a man behind a camera on a tripod",  # Lav Varshney, CC0
    "chelsea": "a tabby cat",  # Stefan van der Walt, CC0
    "coffee": "a cup of coffee on a red saucer",  # Rachel Michetti, CC0
    "rocket": "a rocket on its launch pad",  # SpaceX, public domain
    "coins": "rows of ancient coins",  # Brooklyn Museum, no known copyright restrictions
    "hubble_deep_field": "distant galaxies",  # NASA, public domain
    "brick": "a brick wall",  # CC0Textures, CC0
    "gravel": "a patch of gravel",  # CC0Textures, CC0
    "clock": "a blurred wall clock",  # Stefan van der Walt, public domain
}
HELD_OUT = ("chelsea", "rocket", "coins")  # never trained on, in any pair
TRAINING_ROWS = 8


def conversation(first: str, second: str) -> dict:
    question = [
        *({"type": "image", "path": f"{name}.jpg"} for name in (first, second)),
        {"type": "text", "text": "Catalogue these photographs."},
    ]
    turns = [
        ("user", question),
        ("assistant", f"Photo one shows {PHOTOGRAPHS[first]}. Photo two shows {PHOTOGRAPHS[second]}."),
        ("user", "And the last one again?"),
        ("assistant", f"That was {PHOTOGRAPHS[second]}."),
    ]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in PHOTOGRAPHS:
        Image.fromarray(getattr(data, name)()).save(folder / f"{name}.jpg", quality=95)
    seen = [name for name in PHOTOGRAPHS if name not in HELD_OUT]
    pairs = [(first, second) for first in seen for second in seen if first != second]
    splits = {
        "train": random.Random(0).sample(pairs, TRAINING_ROWS),
        "held_out": zip(HELD_OUT, HELD_OUT[1:] + HELD_OUT[:1], strict=True),
    }
    for split, chosen in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(conversation(*pair)) + "\n" for pair in chosen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
