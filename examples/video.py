"""Finds and names things in a live video, and draws their boxes into boxes.png.

python examples/video.py [FRAME.jpg...]

The frames come at 30 a second, far more than two cores can do, so only the newest ever runs. With
no frames, a camera pans over Matplotlib's sample: the US Navy's portrait of Grace Hopper.
"""

import io
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import detr
import numpy as np
import onnx
import resnet
from huggingface_hub import hf_hub_download
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageDraw

from stageline.pipeline import Pipeline

HERE = Path(__file__).parent
RATE = 30


def panning() -> list[bytes]:
    frames, portrait = [], Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    for left in range(2 * RATE):
        portrait.crop((left, 0, left + 450, 600)).save(file := io.BytesIO(), "JPEG")
        frames.append(file.getvalue())
    return frames


def labels(repository: str) -> dict[str, str]:
    return json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes())["id2label"]


def camera(frames: list[bytes], started: float) -> Iterator[dict[str, bytes]]:
    for i, frame in enumerate(frames):
        time.sleep(max(0, started + i / RATE - time.monotonic()))
        yield {"jpeg": frame}


def main() -> None:
    portraits = panning()
    frames = [Path(name).read_bytes() for name in sys.argv[1:]] or portraits
    np.savez(HERE / "frame.npz", jpeg=portraits[0])
    if not (model := HERE / "detr.onnx").exists():
        onnx.save(detr.build(), model)
    if not (model := HERE / "resnet18.onnx").exists():
        onnx.save(resnet.build(resnet.pretrained(18)), model)
    coarse, fine = labels(detr.REPOSITORY), labels("microsoft/resnet-50")

    with Pipeline.from_config(HERE / "video.yaml") as pipeline:
        for result in pipeline.stream(camera(frames, started := time.monotonic()), latest=True):
            both = zip(result["found"], result["logits"].argmax(axis=1), strict=True)
            names = [f"{coarse[str(a)]} ({fine[str(b)].split(',')[0]})" for a, b in both]
            age = time.monotonic() - started - result.index / RATE
            print(f"frame {result.index:3}, {age:.1f} s old: {', '.join(names) or 'nothing'}")

    draw = ImageDraw.Draw(picture := Image.open(io.BytesIO(frames[result.index])).convert("RGB"))
    for name, box in zip(names, result["boxes"].tolist(), strict=True):
        draw.rectangle(box, outline="lime", width=3)
        draw.text(
            (box[0] + 6, box[1] + 4), name, "lime", font_size=18, stroke_width=2, stroke_fill=0
        )
    picture.save(drawn := HERE / "boxes.png")
    print(f"The last frame's boxes are in {drawn}")


if __name__ == "__main__":
    main()
