"""The vision input of Gemma 4, in which each patch comes with its place in the picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sp_train.batch.media import Outline, Piece
from sp_train.errors import SequenceParallelError
from sp_train.models.media.towers import PIXELS, Inputs, levels_of

PADDING = -1  # in place of a patch's column and row


@dataclass(frozen=True)
class PlacedPatches:
    """`[images or frames, patches, values]`, padded to one length. The tower takes a frame as it takes an image.

    A piece has no padding. Its detail is its patches' places as bytes, of which a video's frames share one copy.
    """

    modalities: ClassVar[tuple[str, ...]] = ("image", "video")
    pools: bool = True  # whether the tower pools a square of patches into a feature; otherwise the processor has

    def pieces(self, backbone: Any, inputs: Inputs) -> list[Piece]:
        pieces, known = [], dict[bytes, bytes]()
        for modality in self.modalities:
            if (pixels := inputs.get(PIXELS[modality])) is None:
                continue
            key, (side, values) = f"{modality}_position_ids", self._geometry(backbone)
            places: Any = np.empty(0) if inputs.get(key) is None else inputs[key].cpu().numpy()
            advice = "Pass both as the processor made them."
            if places.shape[2:] != (2,) or tuple(pixels.shape) != (*places.shape[:2], values):
                raise SequenceParallelError(
                    f"{PIXELS[modality]} has shape {tuple(pixels.shape)} and {key} {places.shape}, but each patch "
                    f"must have {values} values and a place. {advice}"
                )
            for patches, own, real in zip(pixels, places, (places != PADDING).all(-1), strict=True):
                if not (count := int(real.sum())) or count % side**2 or not real[:count].all():
                    raise SequenceParallelError(
                        f"{key} must give each picture a multiple of {side**2} patches, and then the padding of "
                        f"{PIXELS[modality]}. {advice}"
                    )
                detail = own[:count].astype(np.int32).tobytes()
                pieces.append(Piece(modality, patches[:count], known.setdefault(detail, detail)))
        return pieces

    def lengths(self, backbone: Any, outlines: Sequence[Outline], tokens: int) -> list[int] | None:
        return [outline.shape[0] // self._geometry(backbone)[0] ** 2 for outline in outlines]

    def dummy(self, backbone: Any, like: Outline | None) -> Piece:
        side, values = self._geometry(backbone)
        places = np.array([(column, row) for row in range(side) for column in range(side)], np.int32)
        return Piece("image", torch.ones(side**2, values), places.tobytes())

    def encode(self, backbone: Any, pieces: Sequence[Piece], inputs: Inputs) -> Sequence[Tensor]:
        pixels = pad_sequence([piece.pixels for piece in pieces], batch_first=True)
        places = [torch.tensor(np.frombuffer(piece.detail, np.int32)).view(-1, 2) for piece in pieces]
        padded = pad_sequence(places, batch_first=True, padding_value=PADDING).to(pixels.device, torch.int64)
        return levels_of(backbone.get_image_features(pixels, padded, return_dict=True))

    def _geometry(self, backbone: Any) -> tuple[int, int]:
        """The side of a feature in patches, and the values in a patch."""
        config = backbone.config.vision_config
        if self.pools:
            return config.pooling_kernel_size, 3 * config.patch_size**2
        return 1, 3 * config.model_patch_size**2
