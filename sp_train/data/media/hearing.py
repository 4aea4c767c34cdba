"""The earlier names of `audio.py`."""

from sp_train.data.media.audio import AudioClip as Sound
from sp_train.data.media.audio import AudioReader as Hearing
from sp_train.data.media.audio import supports_audio as hears

__all__ = ["Hearing", "Sound", "hears"]
