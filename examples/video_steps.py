"""The Python stages of video.yaml."""

import io
import logging

import numpy as np
from PIL import Image

from stageline.pipeline import InputError

Arrays = dict[str, np.ndarray]

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

log = logging.getLogger(__name__)


def _scaled(picture: Image.Image, size: int, box: tuple[float, ...] | None = None) -> np.ndarray:
    pixels = np.asarray(picture.resize((size, size), Image.Resampling.BILINEAR, box), np.float32)
    return ((pixels / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def decode(jpeg: np.ndarray) -> Arrays:
    try:
        picture = Image.open(io.BytesIO(jpeg.item()), formats=["JPEG"]).convert("RGB")
    except OSError as error:
        raise InputError(f"`jpeg` is not a whole JPEG file: {error}") from error
    return {"pixels": np.asarray(picture), "data": _scaled(picture, 416)[None]}


class Cropper:
    """Cuts out what the detector is sure of, in the classifier's size."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        log.info("keeping detections above %.0f%%", 100 * threshold)

    def __call__(self, pixels: np.ndarray, classes: np.ndarray, guesses: np.ndarray) -> Arrays:
        odds = np.exp(classes[0])
        chances = (odds / odds.sum(axis=1, keepdims=True))[:, :-1]  # the last class is "nothing"
        sure = chances.max(axis=1) > self._threshold
        centres, sizes = guesses[0, sure, :2], guesses[0, sure, 2:]
        picture = Image.fromarray(pixels)
        corners = np.hstack([centres - sizes / 2, centres + sizes / 2]).clip(0, 1)
        boxes = corners * np.float32(picture.size * 2)
        crops = np.float32([_scaled(picture, 224, tuple(box)) for box in boxes.tolist()])
        found = chances[sure].argmax(axis=1)
        return {"boxes": boxes, "found": found, "data": crops.reshape(-1, 3, 224, 224)}
