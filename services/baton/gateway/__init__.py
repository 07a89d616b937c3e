"""The gateway: it checks and tokenises requests, sends them through the router, and streams text back."""
