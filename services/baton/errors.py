import grpc


class BatonError(Exception):
    """A request that was refused or failed, with the gRPC status that says why."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


def invalid(message: str) -> BatonError:
    return BatonError(grpc.StatusCode.INVALID_ARGUMENT, message)


def unavailable(message: str) -> BatonError:
    return BatonError(grpc.StatusCode.UNAVAILABLE, message)
