"""One module for each command. `phoneprune_edge` re-exports the public functions."""
