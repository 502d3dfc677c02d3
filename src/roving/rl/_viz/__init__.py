"""What is made of a run afterwards: plots, videos, a window and ONNX. See docs/seeing.md."""
