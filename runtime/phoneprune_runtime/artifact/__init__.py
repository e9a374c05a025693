"""The artifact on disk: its manifest, checksums and vocabulary."""
