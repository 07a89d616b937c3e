"""The router: it picks workers for each request and carries it from one to the next."""
