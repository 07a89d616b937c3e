"""Which ports a server has opened, and what each gives a caller that has no key."""

import http.client
import urllib.error
import urllib.request

import grpc
import psutil

# A harmless method of each gRPC service that Baton or Ray runs.
_METHODS = (
    "/baton.v1.Cluster/Status",
    "/baton.v1.Worker/Describe",
    "/baton.v1.StateStore/Describe",
    "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo",
    "/ray.rpc.NodeManagerService/GetSystemConfig",
    "/ray.rpc.ObjectManagerService/Pull",
    "/ray.rpc.CoreWorkerService/NumPendingTasks",
    "/ray.rpc.LogService/ListLogs",
)
_PATHS = ("/v1/models", "/metrics", "/api/version")


def listening_ports(pid):
    """The owner of each (host, port) of that process and its descendants."""
    family = [root := psutil.Process(pid), *root.children(recursive=True)]
    return {
        (connection.laddr.ip.removeprefix("::ffff:"), connection.laddr.port): process.name()
        for process in family
        if process.status() != psutil.STATUS_ZOMBIE
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }


def strangers_get(port):
    """The port's answers, or "refused" if it asked for a key and served nothing."""
    answers = _over_grpc(port) or _over_http(port)
    return "refused" if answers and answers <= {"UNAUTHENTICATED", 401} else answers


def _over_grpc(port):
    answers = set()
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        for method in _METHODS:
            try:
                channel.unary_unary(method)(b"", timeout=60)
                answers.add(f"OK: {method}")
            except grpc.RpcError as error:
                answers.add(error.code().name)
    return answers - {"UNIMPLEMENTED", "UNAVAILABLE"}


def _over_http(port):
    answers, opener = set(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path in _PATHS:
        try:
            answers.add(opener.open(f"http://127.0.0.1:{port}{path}", timeout=60).status)
        except urllib.error.HTTPError as error:
            answers.add(error.code)
        except (OSError, http.client.HTTPException) as error:
            answers.add(type(error).__name__)
    return answers - {404}
