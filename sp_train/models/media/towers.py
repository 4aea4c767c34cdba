"""How each kind of tower takes its pixels: which pieces it treats separately, and how to hand it only some."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from sp_train.batch.media import Outline, Piece
from sp_train.compat.towers import use_varlen_attention
from sp_train.errors import SequenceParallelError
from sp_train.models.media.attention import attention_options, tower_attention

PIXELS = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}
PIXEL_MASK = "pixel_attention_mask"
FEATURE_CHOICE = ("vision_feature_layer", "vision_feature_select_strategy")

Inputs = Mapping[str, Any]


class Tower(Protocol):
    """One call of the model's tower and projector."""

    modalities: ClassVar[tuple[str, ...]]

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        """The batch's pieces, each modality's in the order of its placeholder tokens. They are views of its pixels."""

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        """How many features each of a modality's pieces will give, `tokens` in all. None if only the tower can tell."""

    def dummy(self, backbone: Any, like: Outline | None) -> Piece:
        """For a rank that has none. It is shaped like the batch's, so that all ranks refuse a bad shape."""

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        """`[features, levels, hidden]` for each piece, whose pixels are on the device by now."""


def levels_of(outputs: Any) -> Sequence[Tensor]:
    """A tower's outputs as `[features, levels, hidden]` for each image. Levels past the first are DeepStack's."""
    if isinstance(outputs, Tensor):
        return [outputs.flatten(0, -2)[:, None]]
    levels = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or ())]
    if len(levels) == 1:
        return [features[:, None] for features in levels[0]]
    return [torch.stack(features, 1) for features in zip(*levels, strict=True)]


@dataclass(frozen=True)
class PatchGrids:
    """Qwen, GLM and Muse Glimmer: flat patches with a (time, height, width) grid for each image or video.

    The tower attends within one step of time and has no notion of which, so a video is a run of images.
    """

    modalities: ClassVar[tuple[str, ...]] = ("image", "video")
    takes_videos: bool = True  # whether a grid may have more than one step of time

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        pieces = []
        for modality in self.modalities:
            if (pixels := inputs.get(PIXELS[modality])) is None:
                continue
            grids, merge = inputs.get(f"{modality}_grid_thw"), self._merge(backbone)
            frames = [] if grids is None else [(1, h, w) for t, h, w in grids.tolist() for _ in range(t)]
            sizes = [h * w for _, h, w in frames]
            expected = sum(sizes), self._patch_values(backbone)
            if tuple(pixels.shape) != expected or any(h % merge or w % merge for _, h, w in frames):
                raise SequenceParallelError(
                    f"{PIXELS[modality]} has shape {tuple(pixels.shape)}, but {modality}_grid_thw describes {expected}"
                    f" and its heights and widths must be multiples of {merge}. Pass both as the processor made them."
                )
            pieces += [Piece(modality, part, grid) for part, grid in zip(pixels.split(sizes), frames, strict=False)]
        return pieces

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        return [outline.shape[0] // self._merge(backbone) ** 2 for outline in outlines]

    def dummy(self, backbone: Any, like: Outline | None) -> Piece:
        merge = self._merge(backbone)
        return Piece("image", torch.ones(merge**2, self._patch_values(backbone)), (1, merge, merge))

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        pixels = torch.cat([piece.pixels for piece in pieces])
        grids = [piece.detail for piece in pieces]
        if self.takes_videos:  # neighbours of one shape go as one, since positions and windows are found grid by grid
            grids = [(len(list(run)), h, w) for (_, h, w), run in groupby(grids)]
        use_varlen_attention(backbone.get_encoder(modality="image"), tower_attention)
        # Unless they are told a longest segment, the layers each wait for the device to find it.
        options = dict.fromkeys(("max_seqlen", "max_window_seqlen"), max(h * w for _, h, w in grids))
        options |= attention_options(backbone)
        grid_thw = torch.tensor(grids, device=pixels.device)
        outputs = backbone.get_image_features(pixels, grid_thw, return_dict=True, **options)
        return [
            part for features, (t, _, _) in zip(levels_of(outputs), grids, strict=True) for part in features.chunk(t)
        ]

    @staticmethod
    def _merge(backbone: Any) -> int:
        config = backbone.config.vision_config
        return getattr(config, "merge_size", None) or config.spatial_merge_size

    @staticmethod
    def _patch_values(backbone: Any) -> int:
        config = backbone.config.vision_config
        frames = getattr(config, "patch_temporal", None) or config.temporal_patch_size
        return getattr(config, "in_channels", 3) * frames * config.patch_size**2


@dataclass(frozen=True)
class Tiles:
    """LLaVA, InternVL and Gemma3: `[tiles, channels, height, width]`. Video frames come as tiles too."""

    modalities: ClassVar[tuple[str, ...]] = ("image",)
    options: tuple[str, ...] = ()  # the arguments that the model passes on to its tower
    sized: bool = False  # whether it passes on each tile's `image_sizes` too

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        tiles = _pixels(inputs, "image", 4)
        sizes = _image_sizes(inputs, len(tiles)) if self.sized and inputs.get("image_sizes") is not None else None
        return [Piece("image", tile, sizes and sizes[index]) for index, tile in enumerate(tiles)]

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        return _equal_lengths(outlines, tokens)

    def dummy(self, backbone: Any, like: Outline | None) -> Piece:
        return Piece("image", _dummy_tile(backbone, like))

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        pixels, options = torch.stack([piece.pixels for piece in pieces]), _options(inputs, self.options)
        if pieces[0].detail:
            options["image_sizes"] = torch.tensor([piece.detail for piece in pieces], device=pixels.device)
        features = levels_of(backbone.get_image_features(pixels, **options))
        return features if len(features) == len(pieces) else features[0].chunk(len(pieces))


class PaddedTiles:
    """Idefics3 and SmolVLM: `[batch, tiles, channels, height, width]`, where a tile of zeros is padding."""

    modalities: ClassVar[tuple[str, ...]] = ("image",)

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        rows, masks = _pixels(inputs, "image", 5), inputs.get(PIXEL_MASK)
        if not len(rows):
            return []
        if masks is not None and masks.shape != (expected := rows.shape[:2] + rows.shape[3:]):
            raise SequenceParallelError(f"pixel_attention_mask has shape {tuple(masks.shape)}, not {tuple(expected)}.")
        real = torch.ones(rows.shape[:2], device="cpu") if rows.is_meta else rows.flatten(2).any(2)
        places = map(tuple, real.nonzero().tolist())
        return [Piece("image", rows[place], mask=None if masks is None else masks[place]) for place in places]

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        return _equal_lengths(outlines, tokens)

    def dummy(self, backbone: Any, like: Outline | None) -> Piece:
        return Piece("image", _dummy_tile(backbone, like))

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        pixels = torch.stack([piece.pixels for piece in pieces])
        whole = pixels.new_ones(pixels.shape[2:], dtype=torch.bool)
        masks = torch.stack([whole if piece.mask is None else piece.mask.bool() for piece in pieces])
        (features,) = levels_of(backbone.get_image_features(pixels[None], masks[None], return_dict=True))
        return features.chunk(len(pieces))


class AnyResolutionImages:
    """LLaVA-OneVision's images. The features of an image's tiles are stitched and resized, so it stays in one piece."""

    modalities: ClassVar[tuple[str, ...]] = ("image",)

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        from transformers.models.llava_onevision.modeling_llava_onevision import image_size_to_num_patches

        pixels, config = _pixels(inputs, "image", 4, 5), backbone.config
        if not len(pixels):
            return []
        per_sample = inputs.get("batch_num_images")
        per_sample = [1] * len(_image_sizes(inputs)) if per_sample is None else torch.as_tensor(per_sample).tolist()
        sizes = _image_sizes(inputs, sum(per_sample))
        alone = [count == 1 for count in per_sample for _ in range(count)]  # only a sample's sole image is tiled
        counts = [
            image_size_to_num_patches(size, config.image_grid_pinpoints, config.vision_config.image_size) if cut else 1
            for size, cut in zip(sizes, alone, strict=True)
        ]
        if pixels.ndim == 5:  # each image's tiles are padded to the most that any has
            images = [tiles[:count] for tiles, count in zip(pixels, counts, strict=False)]
        else:
            images = [pixels[stop - count : stop] for stop, count in zip(accumulate(counts), counts, strict=True)]
        if list(map(len, images)) != counts:
            raise SequenceParallelError(f"pixel_values has shape {tuple(pixels.shape)}, but needs {counts} tiles.")
        return [Piece("image", tiles, size) for tiles, size in zip(images, sizes, strict=True)]

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        return _equal_lengths(outlines, tokens)

    def dummy(self, backbone: Any, like: Outline | None) -> Piece:
        tile = _dummy_tile(backbone, like)
        return Piece("image", tile[None], tuple(tile.shape[1:]))

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        # The model tells tiled images from the others by their samples, so the others go last, as one sample.
        order = sorted(range(len(pieces)), key=lambda index: len(pieces[index].pixels) == 1)
        tiled = sum(len(piece.pixels) > 1 for piece in pieces)
        outputs = backbone.get_image_features(
            torch.cat([pieces[index].pixels for index in order]),
            torch.tensor([pieces[index].detail for index in order]),
            batch_num_images=[1] * tiled + [max(2, len(pieces) - tiled)],
            **_options(inputs, FEATURE_CHOICE),
        )
        features = dict(zip(order, levels_of(outputs), strict=True))
        return [features[index] for index in range(len(pieces))]


class PooledFrames:
    """LLaVA-OneVision's `[videos, frames, channels, height, width]`. One more feature marks each video's end."""

    modalities: ClassVar[tuple[str, ...]] = ("video",)

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        videos = _pixels(inputs, "video", 5)
        return [Piece("video", frame, index == len(video)) for video in videos for index, frame in enumerate(video, 1)]

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        ends = [int(outline.detail is True) for outline in outlines]
        return [(tokens - sum(ends)) // len(ends) + end for end in ends]

    def dummy(self, backbone: Any, like: Outline | None) -> Piece:
        return Piece("video", _dummy_tile(backbone, like))

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        frames = torch.stack([piece.pixels for piece in pieces])[:, None]  # each as a video of its own
        features = levels_of(backbone.get_video_features(frames, **_options(inputs, FEATURE_CHOICE)))
        return [rows if piece.detail else rows[:-1] for rows, piece in zip(features, pieces, strict=True)]


def _pixels(inputs: Inputs, modality: str, *dimensions: int) -> Tensor:
    pixels = inputs.get(PIXELS[modality])
    if pixels is None:
        return torch.empty(0)
    if not isinstance(pixels, Tensor) or pixels.ndim not in dimensions:
        raise SequenceParallelError(
            f"{PIXELS[modality]} must be a tensor of {' or '.join(map(str, dimensions))} dimensions, as the processor "
            f"makes it, not {getattr(pixels, 'shape', type(pixels).__name__)}."
        )
    return pixels


def _image_sizes(inputs: Inputs, images: int | None = None) -> list[tuple[int, ...]]:
    sizes = inputs.get("image_sizes")
    if sizes is None or images not in (None, len(sizes)):
        raise SequenceParallelError("image_sizes must hold a height and a width for each image of pixel_values.")
    return [tuple(size) for size in torch.as_tensor(sizes).tolist()]


def _equal_lengths(outlines: Sequence[Outline], tokens: int) -> list[int] | None:
    return [tokens // len(outlines)] * len(outlines) if len(set(outlines)) == 1 else None


def _dummy_tile(backbone: Any, like: Outline | None) -> Tensor:
    if like is not None:
        return torch.ones(like.shape[-3:], dtype=backbone.dtype)
    config = backbone.config.vision_config
    size = config.image_size if isinstance(config.image_size, Sequence) else [config.image_size] * 2
    return torch.ones(config.num_channels, *size, dtype=backbone.dtype)


def _options(inputs: Inputs, names: Sequence[str]) -> dict[str, Any]:
    return {name: inputs[name] for name in names if inputs.get(name) is not None} | {"return_dict": True}
