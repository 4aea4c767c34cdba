"""Decodes an image, or a frame of an animation, to the upright RGB picture that a viewer would show."""

import contextlib
import io
import re
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError

from sp_train.data import limits
from sp_train.data.errors import BadRow
from sp_train.data.media.files import MediaFile

Size = tuple[int, int]  # width, height

_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_DEFAULT_DELAY = 100  # milliseconds, as browsers show a frame that states none
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations
_PNG_TAIL = 2**17  # bytes


class NotAnImage(BadRow):
    """Pillow does not know the file's format."""


@contextlib.contextmanager
def open_image(file: MediaFile) -> Iterator[Image.Image]:
    """The image with only its header read. Whatever fails inside the block is a `BadRow`."""
    try:
        with file.open() as stream:
            image = Image.open(stream)
            check_pixels(image.size, file.name)
            yield image
    except BadRow:
        raise
    except Image.DecompressionBombError:
        raise BadRow(f"{file.name} has more than the limit of {limits.MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise NotAnImage(f"{file.name} is broken: it is not in an image format that Pillow reads") from None
    except Exception as error:  # each of Pillow's decoders has its own types
        raise BadRow(f"{file.name} is broken: {error}") from None


def load_image(file: MediaFile) -> Image.Image:
    with open_image(file) as image:
        return as_shown(image)


def image_size(file: MediaFile) -> Size:
    """The size of `load_image(file)`, from the header."""
    with open_image(file) as image:
        if image.format == "PNG" and _ends_with_metadata(file):
            image.load()
        # PNG's own `getexif` always decodes the picture, and TIFF's size is upright already.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        turned = orientation in _QUARTER_TURNS and image.format != "TIFF"
        return (image.height, image.width) if turned else image.size


def animation_delays(file: MediaFile) -> list[float] | None:
    """The seconds for which each frame is shown, or None if the file is no animated image."""
    with contextlib.suppress(NotAnImage), open_image(file) as image:
        if image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False):
            delays = []
            for frame in ImageSequence.Iterator(image):
                frame.load()  # WebP and AVIF tell a frame's delay only then
                delays.append((frame.info.get("duration") or _DEFAULT_DELAY) / 1000)
            return delays
    return None


def check_pixels(size: Size, name: str) -> None:
    if size[0] * size[1] > limits.MAX_PIXELS:
        raise BadRow(f"{name} is {size[0]} x {size[1]}, more than the limit of {limits.MAX_PIXELS:,} pixels")


def as_shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep grey at 255, leaving a white picture
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        scales = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        white = next((scale for scale in scales if values.max() <= scale), values.max())
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:  # what lies under a clear pixel is arbitrary, and often black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _ends_with_metadata(file: MediaFile) -> bool:
    """A PNG may give its orientation after its pixels."""
    with file.open() as stream:
        stream.seek(max(0, stream.seek(0, io.SEEK_END) - _PNG_TAIL))
        return re.search(rb"eXIf|profile type exif|adobe\.xmp", stream.read()) is not None
