"""A worker whose ranks are processes: one has the scheduler and leads, and the others run the plans that it sends."""
