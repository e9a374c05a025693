"""Export of Whisper checkpoints to ONNX, without torch."""
