"""OpenAI's HTTP protocol, as a translation to and from the messages of the gRPC API."""
