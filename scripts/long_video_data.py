"""Makes a 20-minute 1080p video, a row of 128K tokens about it, and a model narrow enough to train on it on a CPU.

    python scripts/long_video_data.py outputs/long-video

docs/vision.md has the command that trains on them.
"""

import argparse
from pathlib import Path

from bench import footage

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder

footage.save_model(folder / "model")
footage.write_video(folder / "video.mp4", seconds=1200, bit_rate="1M")
# With the 128K recipe, the video takes 118,245 tokens. The question brings the row to 131,072.
footage.write_rows(folder / "data.jsonl", "video.mp4", question=("What moves? " * 2000)[:12_781])
