"""Scaling and cropping a picture as ADM does."""

import numpy as np
from PIL import Image

from gencore.data import ImageTransform, Sample
from gencore.settings import sides


class CentreCrop(ImageTransform):
    """ADM's preparation (Dhariwal and Nichol, 2021), on which ImageNet's published FIDs rest."""

    def fitted(self, sample: Sample, rng: np.random.Generator) -> np.ndarray:
        if sample.rendering.pixel_art:
            return super().fitted(sample, rng)
        height, width = sides(self.size)
        # Only a far larger JPEG is shrunk by its decoder.
        image = sample.image(4 * max(height, width), max(self.channels, 3))
        most = 8 * min(image.width / width, image.height / height)  # or a strip grows to gigabytes
        image = _centre(image, round(most * width), round(most * height))
        columns, rows = image.size
        while columns >= 2 * width and rows >= 2 * height:
            columns, rows = columns // 2, rows // 2
            if self.resample != "nearest":  # which must mix no colours
                image = image.resize((columns, rows), Image.Resampling.BOX)
        zoom = max(width / columns, height / rows)
        scaled = round(columns * zoom), round(rows * zoom)
        image = image.resize(scaled, Image.Resampling[self.resample.upper()])
        image = _centre(image, width, height)
        return np.asarray(image).transpose(2, 0, 1).copy()


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    if image.width <= width and image.height <= height:
        return image
    width, height = min(image.width, width), min(image.height, height)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
