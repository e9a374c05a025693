"""Atomic output, progress, hub downloads, units and text files."""
