"""Triton kernels, each beside the function that launches it. `backends/reference` says what they compute.

Launch shapes are fixed in the source: tuning at start-up would take minutes. No kernel is specialised on a number that
varies from step to step, so nothing compiles after warm-up. Offsets into pools are 64-bit.
"""
