"""Each model, written once: a list of (mixer, feed-forward) blocks over the operators of `ops.Ops`."""
