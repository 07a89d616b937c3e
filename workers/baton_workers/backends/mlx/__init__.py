"""The `mlx` back end: Metal on Apple silicon, and MLX's CPU device elsewhere."""
