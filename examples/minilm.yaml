name: minilm
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
shapes: {input_ids: [4, 16]}      # the other inputs share these dimensions
stages:
  - name: front
    device: cpu                   # no `until`, so the cut is measured
  - name: back
    device: [cuda, opencl, cpu]   # the first of these that is present
