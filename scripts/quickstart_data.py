"""Writes the quickstart's H.264 videos, and several questions about each:  quickstart_data.py FOLDER

Each video pans over four real photographs, which ship with scikit-image. The descriptions are model-written.
"""

import json
import random
import sys
from pathlib import Path

import av
from PIL import Image
from skimage import data

PHOTOGRAPHS = {
    "astronaut": "an astronaut",  # NASA, public domain
    "camera": "a man with a camera",  # Lav Varshney, CC0
    "coffee": "a cup of coffee",  # Rachel Michetti, CC0
    "hubble_deep_field": "galaxies",  # NASA, public domain
    "brick": "a brick wall",  # CC0Textures, CC0
    "gravel": "gravel",  # CC0Textures, CC0
    "chelsea": "a cat",  # Stefan van der Walt, CC0
    "rocket": "a rocket",  # SpaceX, public domain
    "coins": "coins",  # Brooklyn Museum, no known copyright restrictions
    "clock": "a clock",  # Stefan van der Walt, public domain
}
HELD_OUT = ["chelsea", "coins", "clock", "rocket"]  # never trained on, in any video
TRAINING_VIDEOS = 4
SIDE, RATE, SCENE_SECONDS = 384, 10, 3


def write_video(path: Path, scenes: list[str]) -> None:
    frames = RATE * SCENE_SECONDS
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "veryfast"}, width=SIDE, height=SIDE)
        for name in scenes:
            photograph = Image.fromarray(getattr(data, name)()).convert("RGB").resize((SIDE + frames,) * 2)
            for step in range(frames):
                view = photograph.crop((step, step, step + SIDE, step + SIDE))
                container.mux(stream.encode(av.VideoFrame.from_image(view)))
        container.mux(stream.encode())


def questions(video: str, scenes: list[str], absent: list[str], draw: random.Random) -> list[dict]:
    shown, others = ([PHOTOGRAPHS[name] for name in names] for names in (scenes, absent))
    right = draw.choice(shown)
    options = draw.sample([right, *others[:2]], 3)
    asked = [
        {"question": "What is shown first?", "answer": f"It opens on {shown[0]}."},
        {"question": "What is shown last?", "answer": f"It closes on {shown[-1]}."},
        {"question": f"Does it show {draw.choice(shown)}?", "answer": "It does."},
        {"question": f"Does it show {draw.choice(others)}?", "answer": "It does not."},
        {"question": "Which of these appears?", "options": options, "answer": right},
    ]
    return [{"video": video, **row} for row in asked]


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draw, seen = random.Random(0), [name for name in PHOTOGRAPHS if name not in HELD_OUT]
    splits = {"train": [draw.sample(seen, 4) for _ in range(TRAINING_VIDEOS)], "held_out": [HELD_OUT]}
    for split, videos in splits.items():
        rows = []
        for number, scenes in enumerate(videos):
            write_video(folder / f"{split}-{number}.mp4", scenes)
            rows += questions(f"{split}-{number}.mp4", scenes, [name for name in seen if name not in scenes], draw)
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
