"""The JAX back ends: `jax` is plain XLA, `tpu` adds Pallas kernels, and `tpu-sim` interprets those kernels."""
