"""ONNX graph construction for Whisper's components."""
