"""The `cpu` back end: plain PyTorch. Its operators define what every other back end must compute."""
