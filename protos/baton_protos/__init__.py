"""Baton's protocols: the .proto files, their generated stubs and the gRPC settings that all parts share."""
