"""Error rates, paired comparison, and validation on held-out speech."""
