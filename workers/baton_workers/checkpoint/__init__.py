"""Finding a checkpoint, and reading its settings and tensors, with no array framework but NumPy."""
