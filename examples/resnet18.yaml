# classify.py builds the model, as does: python examples/resnet.py 18 examples/resnet18.onnx
model: resnet18.onnx
stages:
  - name: trunk
    device: [cuda, opencl, cpu]   # the first of these that is present
    until: layer2.1
  - name: head
    device: cpu
