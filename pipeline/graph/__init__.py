"""Reading, inspecting, rewriting and writing ONNX."""
