"""Checkpoint loading and the torch implementation of Whisper."""
