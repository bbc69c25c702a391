"""Names what is in pictures, with ResNet-18 in two stages.

python examples/classify.py [PICTURE...]

With no picture, it takes Matplotlib's sample: the US Navy's portrait of Grace Hopper.
"""

import json
import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import resnet
from huggingface_hub import hf_hub_download
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps

from stageline.pipeline import Pipeline

HERE = Path(__file__).parent
MEAN, DEVIATION = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # of ImageNet's colours


def prepare(picture: str) -> dict[str, np.ndarray]:
    upright = ImageOps.exif_transpose(Image.open(picture)).convert("RGB")
    pixels = np.asarray(ImageOps.fit(upright, (224, 224))) / 255
    return {"data": ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None]}


def main() -> None:
    pictures = sys.argv[1:] or [get_sample_data("grace_hopper.jpg", asfileobj=False)]
    described = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    labels = json.loads(described.read_bytes())["id2label"]  # ImageNet's, by number
    if not (model := HERE / "resnet18.onnx").exists():
        onnx.save(resnet.build(resnet.pretrained(18)), model)

    with Pipeline.from_config(HERE / "resnet18.yaml") as pipeline:
        for picture, result in zip(pictures, pipeline.stream(map(prepare, pictures)), strict=True):
            odds = np.exp(result["logits"][0])
            print(Path(picture).name)
            for best in np.argsort(-odds)[:3]:
                print(f"{odds[best] / odds.sum():6.0%}  {labels[str(best)]}")


if __name__ == "__main__":
    main()
