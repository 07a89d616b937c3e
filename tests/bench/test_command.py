"""`baton bench` against Baton, over both protocols."""

import json
import shutil
import socket
import sys

import pytest

from baton import cli
from baton_workers.config import Speculation
from tests.gateway.test_access import write_certificate
from tests.support import chats
from tests.support.clusters import in_process
from tests.support.programs import free_port

PROTOCOLS = pytest.mark.parametrize("protocol", ["grpc", "http"])


@pytest.fixture
def bench(monkeypatch, capsys):
    """The exit status, standard output and standard error."""

    def bench(*arguments):
        monkeypatch.setattr(sys, "argv", ["baton", "bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return bench


@pytest.fixture(scope="module")
def tokens_only(hybrid, tmp_path_factory):
    """A server with speculation, a short context and no tokenizer."""
    folder = tmp_path_factory.mktemp("bare") / "model"
    shutil.copytree(hybrid, folder, ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    with in_process(folder, ["colocated"], "auto", speculation=Speculation.parse("mtp:2"), max_context=128) as service:
        yield service


def at(service, protocol):
    return ("--server", service.address) if protocol == "grpc" else ("--url", f"http://127.0.0.1:{service.http_port}")


def test_with_no_options_it_fits_the_context_and_reports_in_three_ways(bench, tokens_only, tmp_path):
    files = "--output", tmp_path / "run.json", "--plot", tmp_path / "run.png"
    status, table, _ = bench(*at(tokens_only, "grpc"), *files)
    report = json.loads((tmp_path / "run.json").read_text())
    assert status == 0 and "16 succeeded in" in table and "between tokens" in table
    assert (report["tokens"]["prompt"], report["tokens"]["cached"], report["tokens"]["output"]) == (16 * 64, 0, 16 * 16)
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@PROTOCOLS
def test_later_turns_hit_the_cache_but_a_later_run_does_not(bench, tokens_only, protocol):
    shape = "--rate=50", "--requests=4", "--turns=2", "--prompt-tokens=50", "--output-tokens=5"
    status, out, _ = bench(*at(tokens_only, protocol), *shape, "--json")
    rows = sorted(json.loads(out)["records"], key=lambda row: row["turn"])
    assert (
        status == 0 and [(row["prompt_tokens"], row["output_tokens"]) for row in rows] == [(50, 5)] * 2 + [(105, 5)] * 2
    )
    assert [row["cached_tokens"] >= 49 for row in rows] == [False, False, True, True]


@PROTOCOLS
def test_a_chat_needs_a_template(bench, tokens_only, protocol):
    status, _, complaint = bench(*at(tokens_only, protocol), "--prompts=chat")
    assert status == 1 and "cannot take --prompts chat" in complaint and "no tokenizer" in complaint


@PROTOCOLS
def test_chats_with_a_key_and_several_tokens_to_a_message(bench, hybrid, protocol):
    with chats.scripted(hybrid, api_keys=("secret",)) as service:
        service.router.script("abcdefghijk", step=3)
        assert "key" in bench(*at(service, protocol))[2]
        _, out, _ = bench(*at(service, protocol), "--api-key=secret", "--requests=2", "--turns=2", "--json")
    report = json.loads(out)
    assert report["workload"]["prompts"] == "chat" and "secret" not in out
    assert [row["output_tokens"] for row in report["records"]] == [12, 12]
    assert [report["latency_ms"][name]["count"] for name in ("between_tokens", "between_messages")] == [18, 8]
    assert abs(report["records"][0]["prompt_tokens"] - 128 - len("user: ?assistant: ")) <= 3  # Half a word.


@PROTOCOLS
def test_tls_needs_a_trusted_certificate(bench, hybrid, protocol, tmp_path):
    files = write_certificate(tmp_path)
    with chats.scripted(hybrid, **files) as service:
        flag, address = at(service, protocol)
        arguments = flag, address.replace("http:", "https:"), "--requests=1"
        assert "is unavailable" in bench(*arguments, "--tls")[2]
        assert "1 succeeded" in bench(*arguments, "--tls-ca", files["tls_cert"])[1]


@pytest.mark.parametrize("flag", ["--server=127.0.0.1:{}", "--url=http://127.0.0.1:{}"])
def test_an_absent_or_silent_server_is_named(bench, flag):
    port = free_port()
    status, out, complaint = bench(flag.format(port))
    assert (status, out) == (1, "") and f"127.0.0.1:{port}" in complaint and "is unavailable" in complaint
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "after 0.1 s" in bench(flag.format(silent.getsockname()[1]), "--timeout=0.1")[2]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--rate=1 --concurrency=2", "not both"),
        ("--rate=nan", "Invalid value for '--rate'"),
        ("--rate=0", "Invalid value for '--rate'"),
        ("--concurrency=8 --requests=4", "at least 8"),
        ("--prefixes=2", "goes with --prefix-tokens"),
        ("--think-seconds=1", "goes with --turns"),
        ("--model=other", "goes with --url"),
        ("--server=127.0.0.1:{port} --url=http://127.0.0.1:{port}", "not both"),
        ("--server=http://127.0.0.1:{port}", "as --url"),
        ("--url=127.0.0.1:{port}", "must look like"),
        ("--url=http://me:secret@127.0.0.1:{port}", "may not hold a user"),
        ("--url=http://127.0.0.1:{port} --tls", "https://"),
        ("--output={folder}/absent/run.json", "no folder"),
        ("--plot={folder}/run.txt", ".png, .svg, .pdf"),
        ("--plot={folder}/run.png", "--plot needs matplotlib"),
    ],
)
def test_bad_options_are_refused_before_any_request(bench, arguments, complaint, monkeypatch, tmp_path):
    port = free_port()
    monkeypatch.setenv("BATON_SERVER", f"127.0.0.1:{port}")
    monkeypatch.delitem(sys.modules, "baton.bench.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    status, _, said = bench(*(word.format(port=port, folder=tmp_path) for word in arguments.split()))
    assert status and complaint in said and "Trying" not in said
