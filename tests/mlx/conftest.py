import importlib.util

if not importlib.util.find_spec("mlx_lm"):  # MLX is not published for every platform.
    collect_ignore_glob = ["test_*.py"]
