"""A whole cluster, on this machine or on an existing Ray: the controller, the store, the workers and the gateway."""
