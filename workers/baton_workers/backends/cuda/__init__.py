"""The `cuda` back end: Triton kernels, cuBLAS and CUDA graphs. `cuda-sim` interprets the same kernels."""
