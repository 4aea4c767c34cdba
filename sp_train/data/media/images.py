"""Decodes an image to the upright RGB picture that a viewer would show."""

import math
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from sp_train.data import limits
from sp_train.data.errors import BadRow
from sp_train.data.media.files import MediaFile


def load_image(file: MediaFile, max_pixels: int | None) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), file.open() as stream:
            image = Image.open(stream)
            check_pixels(image.size, file.name)
            return shrink(_to_rgb(ImageOps.exif_transpose(image)), max_pixels)
    except BadRow:
        raise
    except Image.DecompressionBombError:
        raise BadRow(f"{file.name} has more than the limit of {limits.MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadRow(f"{file.name} is broken: it is not in an image format that Pillow reads") from None
    except Exception as error:  # each of Pillow's decoders has its own types
        raise BadRow(f"{file.name} is broken: {error}") from None


def check_pixels(size: tuple[int, int], name: str) -> None:
    if size[0] * size[1] > limits.MAX_PIXELS:
        raise BadRow(f"{name} is {size[0]} x {size[1]}, more than the limit of {limits.MAX_PIXELS:,} pixels")


def shrink(image: Image.Image, max_pixels: int | None) -> Image.Image:
    if max_pixels is None or image.width * image.height <= max_pixels:
        return image
    scale = math.sqrt(max_pixels / (image.width * image.height))
    return image.resize((max(1, int(image.width * scale)), max(1, int(image.height * scale))), Image.Resampling.BICUBIC)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep grey at 255, leaving a white picture
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        scales = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        white = next((scale for scale in scales if values.max() <= scale), values.max())
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:  # what lies under a clear pixel is arbitrary, and often black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
