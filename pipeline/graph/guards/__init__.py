"""Has ONNX Runtime fail a run in which it would leave part of a tensor unwritten."""
