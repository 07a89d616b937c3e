"""A whole cluster on this machine: Ray, the store, the workers and the gateway."""
