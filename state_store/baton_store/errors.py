"""What can go wrong while a snapshot travels. The remedy is always the same: compute the state again."""

import grpc


class StoreError(Exception):
    """The store or its catalog could not do what was asked."""


class StoreFullError(StoreError):
    """The budget, or a lease's share of it, is spent."""


class MissingError(StoreError):
    """No such lease, blob or snapshot."""


class SnapshotError(StoreError):
    """A snapshot is damaged, or belongs to other weights."""


class RefusedError(StoreError):
    """The call is malformed, or past a limit."""


class UnreachableError(StoreError):
    """A shard does not answer."""


# How each error crosses gRPC.
STATUS_CODES: dict[type[StoreError], grpc.StatusCode] = {
    StoreFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    MissingError: grpc.StatusCode.NOT_FOUND,
    SnapshotError: grpc.StatusCode.DATA_LOSS,
    RefusedError: grpc.StatusCode.INVALID_ARGUMENT,
    UnreachableError: grpc.StatusCode.UNAVAILABLE,
    StoreError: grpc.StatusCode.UNKNOWN,
}
