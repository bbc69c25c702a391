# A JPEG in; boxes out, with a label from each model. video.py builds the models and the sample.
name: video
sample: frame.npz
stages:
  - {name: decode, python: video_steps.py:decode}
  - {name: detect, model: detr.onnx}
  - {name: crop, python: video_steps.py:Cropper, params: {threshold: 0.7}}
  - {name: classify, model: resnet18.onnx, batching: {max_size: 8}}   # any number of crops
outputs: {boxes: crop.boxes, found: crop.found, logits: classify.logits}
