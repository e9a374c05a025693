"""Choose a compression plan that satisfies the constraints of a build."""
