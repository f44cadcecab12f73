"""Lossy compression, as images meet it on their way to the defender."""

from io import BytesIO

import numpy as np
import torch
from torch import Tensor

JPEG_CHANNELS = (1, 3)


def through_jpeg(pixels: Tensor, quality: int) -> Tensor:
    """Stored pixels after each image is saved as a JPEG file and opened again."""
    from PIL import Image

    arrays = pixels.squeeze(3).numpy().copy()
    for index, array in enumerate(arrays):
        file = BytesIO()
        Image.fromarray(array).save(file, "JPEG", quality=quality)
        arrays[index] = np.asarray(Image.open(file, formats=["JPEG"]))
    return torch.from_numpy(arrays).view(pixels.shape)
