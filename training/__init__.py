"""Training of Baton's bundled demonstration model. The server does not import this package."""
