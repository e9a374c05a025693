"""From windows to segments: token search, fallback, language detection and word timestamps."""
