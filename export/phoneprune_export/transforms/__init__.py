"""Checkpoint transforms that precede graph construction."""
