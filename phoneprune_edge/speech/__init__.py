"""Speech corpora: manifests, splits, clips and synthetic speech."""
