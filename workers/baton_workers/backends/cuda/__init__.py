"""The `cuda` back end: Triton kernels, cuBLAS and CUDA graphs. As `cuda-sim`, the same kernels in Triton's interpreter."""
