"""Keys and TLS on the two public ports."""

import datetime
import ipaddress
import logging
import socket
import ssl

import grpc
import openai
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from baton import Client
from baton.gateway.config import GatewayConfig
from baton.gateway.http_api import _Routes
from baton_protos.v1 import inference_pb2
from baton_workers.errors import SetupError
from tests.support import chats
from tests.support.chats import fetch, grpcurl
from tests.support.clusters import refusal

KEYS = {"api_keys": ("secret-one", "secret-two"), "admin_key": "secret-admin"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chats.write_reasoner(tmp_path_factory.mktemp("reasoner"))


@pytest.fixture(scope="module")
def service(folder):
    with chats.scripted(folder, **KEYS) as service:
        service.router.script("ok")
        yield service


def write_certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    folder.mkdir(exist_ok=True)
    pem, files = serialization.Encoding.PEM, {"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}
    files["tls_cert"].write_bytes(certificate.public_bytes(pem))
    files["tls_key"].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return files


@pytest.mark.parametrize("given", [None, "", "Bearer", "Bearer ", "Bearer secret", "Basic secret-one", "secret-one"])
def test_every_call_but_health_needs_a_key(service, given):
    headers = {} if given is None else {"authorization": given}
    for route in _Routes(service.gateway, None).application().router.routes():
        path = route.resource.canonical.format(name="test")
        status, *_ = fetch(service.http_port, path, headers=headers, method=route.method)
        assert status == (200 if path == "/health" else 401), path

    services = inference_pb2.DESCRIPTOR.services_by_name.values()
    methods = [f"/{each.full_name}/{method.name}" for each in services for method in each.methods]
    with grpc.insecure_channel(service.address) as channel:
        for method in [*methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
            with pytest.raises(grpc.RpcError) as error:
                list(channel.unary_stream(method)(b"", metadata=list(headers.items())))
            assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"  # SERVING


@pytest.mark.parametrize("key", [*KEYS["api_keys"], KEYS["admin_key"]])
def test_any_of_the_keys_serves(service, key):
    with Client(service.address, api_key=key) as client, chats.openai_client(service.http_port, key) as http:
        assert client.generate("a").text == "ok"
        assert http.models.list().data[0].id == "test"
        assert "secret" not in str(client.status()) + str(client.describe_model()) + repr(service.gateway.config)
    assert fetch(service.http_port, "/metrics", headers={"Authorization": f"bearer {key}"})[::2] == (200, "up 1\n")


@pytest.mark.parametrize(
    ("config", "outcomes"),
    [
        (KEYS, {None: "UNAUTHENTICATED", "secret-one": "PERMISSION_DENIED", "secret-admin": "OK"}),
        ({"api_keys": ("secret-one",)}, {None: "UNAUTHENTICATED", "secret-one": "PERMISSION_DENIED"}),
        ({"admin_key": "secret-admin"}, {None: "UNAUTHENTICATED", "secret-admin": "OK"}),
        ({}, {None: "OK"}),
    ],
)
def test_drain_needs_the_admin_key(folder, config, outcomes):
    with chats.scripted(folder, **config) as service:
        for key, outcome in outcomes.items():
            with Client(service.address, api_key=key) as client:
                if outcome == "OK":
                    client.drain("decode-1")
                else:
                    assert refusal(client.drain, "decode-1").code.name == outcome
            assert service.router.drained == ["decode-1"] * (outcome == "OK")


def test_keys_stay_out_of_replies_and_logs(service, caplog):
    caplog.set_level(logging.DEBUG, "aiohttp")
    caplog.set_level(logging.DEBUG, "baton")
    with (
        chats.openai_client(service.http_port, "secret-typo") as http,
        pytest.raises(openai.AuthenticationError) as error,
    ):
        http.models.list()
    with socket.create_connection(("127.0.0.1", service.http_port)) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nAuthorization : Bearer secret-one\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert "secret" not in caplog.text + str(error.value)


def test_tls_on_both_ports(folder, tmp_path):
    files, stranger = write_certificate(tmp_path), write_certificate(tmp_path / "other")["tls_cert"]
    trust = ssl.create_default_context(cafile=files["tls_cert"])
    with chats.scripted(folder, **files, **KEYS) as service:
        service.router.script("ok")
        with Client(service.address, api_key="secret-one", tls=files["tls_cert"]) as client:
            assert client.generate("a").text == "ok"
        with chats.openai_client(service.http_port, "secret-one", "https", trust) as http:
            assert http.models.list().data[0].id == "test"

        for tls in (False, stranger):
            with Client(service.address, api_key="secret-one", tls=tls) as client:
                assert refusal(client.status).code == grpc.StatusCode.UNAVAILABLE
        with pytest.raises(openai.APIConnectionError):
            service.openai.models.list()

        trusting = ("-cacert", files["tls_cert"])
        assert "Unauthenticated" in grpcurl(*trusting, service.address, "list").stderr
        listed = grpcurl(*trusting, "-H", "authorization: Bearer secret-one", service.address, "list")
        assert "baton.v1.Inference" in listed.stdout


def test_bad_settings_are_refused_at_once(tmp_path):
    files, other = write_certificate(tmp_path), write_certificate(tmp_path / "other")
    for config, message in [
        ({"api_keys": ("",)}, "--api-key must be"),
        ({"admin_key": "secret\n"}, "--admin-key must be"),
        ({"api_keys": ("secret",), "admin_key": "secret"}, "must differ"),
        ({"tls_cert": files["tls_cert"]}, "go together"),
        (files | {"tls_key": other["tls_key"]}, "must be a PEM certificate chain"),
        (files | {"tls_key": tmp_path / "missing"}, "No such file"),
        ({"tool_parser": "mistral"}, "auto, qwen, hermes"),
    ]:
        with pytest.raises(SetupError, match=message) as error:
            GatewayConfig(**config)
        assert "secret" not in str(error.value)
