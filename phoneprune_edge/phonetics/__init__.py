"""Grapheme-to-phoneme conversion (G2P), contrast tables and forced alignment."""
