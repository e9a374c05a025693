"""The pruning study: methods, sparsity, γ, triplets and the random-frames control."""
