"""Pallas TPU kernels, each beside the function that launches it.

Slots, lengths and page tables are prefetched as scalars, so each grid step moves only its own request's state between
HBM and VMEM. Pools are aliased to outputs and updated in place. A block always spans the last two axes of its array,
which suits a TPU's tiling at any head width. XLA normalises the inputs and puts them in that order.
"""
