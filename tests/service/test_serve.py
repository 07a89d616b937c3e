"""`baton serve` and its companions as a user runs them, with Ray."""

import http.server
import json
import os
import re
import signal
import socket
import subprocess
import threading
import urllib.request

import psutil
import pytest
import transformers

from baton import Client, Sampling
from benchmarks.shapes import write_config
from tests.support.clusters import BATON, Served, baton, is_alive
from tests.support.engines import prompt_of
from tests.support.oracle import Oracle, oracle_for
from tests.support.ports import listening_ports, strangers_get
from tests.support.programs import RedisServer, eventually, free_port, require

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIR = "--prefill", "cpu", "--decode", "cpu"
ALWAYS = "--disaggregate=always"
API_KEY, ADMIN_KEY, CLUSTER_KEY = "secret-for-clients", "secret-for-admins", "secret-for-workers"


@pytest.fixture(scope="module")
def served(hybrid, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with (
        RedisServer(tmp_path_factory.mktemp("redis")) as redis,
        Served(
            hybrid,
            *PAIR,
            "--decode",
            "cpu",
            "--redis",
            redis.url,
            "--speculate=mtp:2",
            "--max-context=1000",
            ALWAYS,
            "--grace=300",
            *("--store-disk", tmp_path_factory.mktemp("disk"), "--store-disk-size=64MiB"),
            f"--cluster-key={CLUSTER_KEY}",
            *("--admin-key", ADMIN_KEY),
            BATON_API_KEY=API_KEY,
            HOME=str(home),
        ) as served,
        Client(served.address, api_key=API_KEY) as client,
    ):
        served.wait_for("Ready")
        served.client.close()
        served.client, served.home = client, home
        yield served


def test_qwen3_5_matches_transformers_through_the_whole_service(hybrid, served):
    for length in (1, 64, 700):
        answer = served.client.generate(prompt_of(length), Sampling(max_tokens=20, temperature=0, ignore_eos=True))
        oracle_for(hybrid).check(prompt_of(length), list(answer.token_ids))
        assert answer.route.handoff_bytes and answer.usage.drafted_tokens


def test_status(served):
    status = json.loads(baton("status", "--json", "--server", served.address, "--api-key", API_KEY).stdout)
    summary = [(w["id"], w["role"], w["backend"], w["state"], w["active_requests"]) for w in status["workers"]]
    assert summary == [
        (id, id.split("-")[0], "cpu", "ready", 0) for id in ("prefill-cpu-0", "decode-cpu-0", "decode-cpu-1")
    ]
    assert all(psutil.Process(worker["pid"]).cmdline()[0].startswith("ray::") for worker in status["workers"])
    assert (status["max_context"], status["store"]["catalog"]) == (1000, "redis")
    assert status["store"]["disk_budget_bytes"] == 64 << 20
    assert "decode-cpu-1" in baton("status", BATON_SERVER=served.address, BATON_ADMIN_KEY=ADMIN_KEY).stdout


def dashboard(served, path):
    url, token_path = re.search(
        r"Ray dashboard: (http://127\.0\.0\.1:\d+) \(its token is in (.+)\)", served.log
    ).groups()
    with open(token_path) as token:
        request = urllib.request.Request(url + path, headers={"Authorization": f"Bearer {token.read()}"})
    return urllib.request.urlopen(request).read().decode()


def test_the_dashboard_names_the_actors_and_shows_their_logs(served):
    actors = json.loads(dashboard(served, "/api/v0/actors"))["data"]["result"]["result"]
    ids = {actor["name"]: actor["actor_id"] for actor in actors}
    assert ids.keys() == {"controller", "state-store", "prefill-cpu-0", "decode-cpu-0", "decode-cpu-1"}
    assert "decode-cpu-1 listens on" in dashboard(
        served, f"/api/v0/logs/file?actor_id={ids['decode-cpu-1']}&suffix=err"
    )


def test_no_secret_shows_in_the_dashboard_the_log_or_the_status(served):
    states = [f"/api/v0/{kind}?detail=1" for kind in ("actors", "jobs", "tasks", "workers", "runtime_envs")]
    shown = "".join(dashboard(served, path) for path in ("/api/jobs/", "/nodes?view=summary", *states))
    assert "baton serve" in shown
    assert "secret-for" not in shown + served.log + str(served.client.status())


def test_every_port_refuses_a_caller_with_no_key(served):
    ports = listening_ports(served.process.pid)
    assert len(ports) > 12 and {host for host, _ in ports} == {"127.0.0.1"}
    answers = {f"{owner}, port {port}": strangers_get(port) for (_, port), owner in ports.items()}
    assert {name: answer for name, answer in answers.items() if answer != "refused"} == {}


def test_only_workers_load_an_array_framework(served):
    workers, server = {worker.pid for worker in served.client.status().workers}, psutil.Process(served.process.pid)
    processes = [process for process in (server, *server.children(recursive=True)) if is_alive(process)]
    assert {p.pid for p in processes if any("libtorch" in mapping.path for mapping in p.memory_maps())} == workers


def test_generate_and_chat(served):
    flags = "--server", served.address, "--api-key", API_KEY, "--temperature", 0, "--max-tokens", 9
    settings = Sampling(max_tokens=9, temperature=0)
    first = served.client.generate(turns := [{"role": "user", "content": "héllo"}], settings).text
    turns += [{"role": "assistant", "content": first}, {"role": "user", "content": "more"}]
    second = served.client.generate(turns, settings).text

    result = baton("generate", "-", *flags, stdin="héllo")
    assert result.stdout == first + "\n"
    for part in (
        "prefill-cpu-0 → state store → decode-cpu-",
        "delta.recurrent 18.4 kB",
        "first token after",
        "tokens/s",
    ):
        assert part in result.stderr
    assert baton("chat", *flags, stdin="héllo\nmore\n/clear\nhéllo\n").stdout == f"{first}\n{second}\n{first}\n"


def workers_of(served):
    return {worker.id: worker for worker in served.client.status().workers}


def started_stream(served, tokens):
    """And the worker that decodes it."""
    stream = served.client.stream([1], Sampling(max_tokens=tokens, ignore_eos=True))
    next(stream), next(stream)
    return stream, next(w for w in workers_of(served).values() if w.role == "decode" and w.active_requests)


def wait_for_replacement(served, worker):
    eventually(lambda: (new := workers_of(served)[worker.id]).state == "ready" and new.pid != worker.pid, seconds=300)


def test_a_killed_worker_and_store_come_back_and_the_stream_goes_on(served):
    stream, worker = started_stream(served, 300)
    [store] = [p for p in psutil.Process(served.process.pid).children(recursive=True) if "StateStore" in p.name()]
    os.kill(worker.pid, signal.SIGKILL)
    *_, last = stream
    assert (last.usage.completion_tokens, len(set(last.route.decode_workers))) == (300, 2)

    store.kill()
    wait_for_replacement(served, worker)
    eventually(lambda: served.client.status().store.budget_bytes, seconds=200)
    assert served.client.generate(prompt_of(70, seed=5), Sampling(max_tokens=3, ignore_eos=True)).route.handoff_bytes


def test_sigterm_drains_a_worker_and_so_does_baton_drain(served):
    stream, worker = started_stream(served, 400)
    os.kill(worker.pid, signal.SIGTERM)
    *_, last = stream
    assert (last.usage.completion_tokens, len(set(last.route.decode_workers))) == (400, 2)
    wait_for_replacement(served, worker)

    command = "drain", worker.id, "--server", served.address, "--admin-key"
    assert "admin key" in one_line(baton(*command, API_KEY))
    assert baton(*command, ADMIN_KEY).returncode == 0 and workers_of(served)[worker.id].state == "drained"


def test_sigterm_lets_streams_finish_and_leaves_nothing(served):
    """The last use of the shared server."""
    started = psutil.Process(served.process.pid).children(recursive=True)
    stream, _ = started_stream(served, 200)
    served.process.terminate()
    *_, last = stream
    assert last.usage.completion_tokens == 200
    assert served.process.wait(timeout=120) == 0 and not any(map(is_alive, started))
    assert "Traceback" not in served.log
    assert not list(served.home.glob("*ray*")) and not (served.home / ".ray").exists()


def test_real_weights_equal_transformers():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with Served(CHAT_MODEL, *PAIR, ALWAYS, "--dtype", "float32", "--no-dashboard") as served:
        served.wait_for("Ready")
        answer = served.client.generate(messages, Sampling(max_tokens=40, temperature=0))
        assert served.stop(signal.SIGINT) == (0, [])
    prompt = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert list(answer.token_ids) == Oracle(CHAT_MODEL).generate(prompt["input_ids"], 40)
    assert "Paris" in answer.text and answer.route.handoff_bytes == len(prompt["input_ids"]) * 30 * 2 * 3 * 64 * 4


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_start_up_leaves_nothing(how):
    with Served("demo", "--no-dashboard") as served:
        served.wait_for("Workers: --colocated")
        status, left = served.stop(how)
    assert how == signal.SIGKILL or (status, left) == (0, [])
    # After SIGKILL, some of Ray's processes wait a minute for their head to come back.
    eventually(lambda: not any(map(is_alive, left)), seconds=180)


@pytest.mark.slow
def test_it_serves_on_a_ray_that_has_no_dashboard(tmp_path):
    (tmp_path / "aiohttp_cors.py").write_text("raise ModuleNotFoundError('only the dashboard needs this')")
    with Served("demo", PYTHONPATH=str(tmp_path)) as served:
        served.wait_for("Ready")
        assert "dashboard did not start" in served.log
        assert served.client.generate("import", Sampling(max_tokens=2)).token_ids


@pytest.mark.slow
def test_it_contacts_nothing_but_loopback(tmp_path):
    """In a network namespace with a default route, so that an attempt would be made and seen, yet reach nothing."""
    for program, package in (("strace", "strace"), ("unshare", "util-linux"), ("ip", "iproute2")):
        require(program, f"on Linux, `apt-get install {package}`")
    script = """
        ip link set lo up && ip link add out type veth peer name nowhere && ip address add 192.0.2.1/24 dev out &&
        ip link set out up && ip link set nowhere up && ip route add default dev out &&
        exec strace --seccomp-bpf -f -qq -e trace=bind,connect,sendto -o "$0" "$@"
    """
    trace, log = tmp_path / "trace", tmp_path / "log"
    with log.open("w") as output:
        tracer = subprocess.Popen(
            ["unshare", "-rn", "sh", "-c", script, trace, *BATON, "serve", "demo", *PAIR], stderr=output
        )
    try:
        eventually(lambda: "Ready" in log.read_text() or tracer.poll() is not None, seconds=400)
    finally:
        for server in psutil.Process(tracer.pid).children() if tracer.poll() is None else []:
            server.terminate()
    assert tracer.wait(timeout=90) == 0, log.read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.gpu
def test_two_workers_share_a_gpu(tmp_path):
    flags = "--prefill", "cuda", "--decode", "cuda", ALWAYS, "--random-weights", "--no-dashboard"
    with Served(write_config("0.8B", tmp_path), *flags, "--worker-memory", "8GiB", "--max-requests", 8) as served:
        served.wait_for("Ready")
        answer = served.client.generate(prompt_of(3000), Sampling(max_tokens=50, ignore_eos=True))
    assert len(answer.token_ids) == 50 and answer.route.handoff_bytes > 3000 * 12 << 10


@pytest.mark.gpu
@pytest.mark.parametrize(("prefill", "decode"), [("cuda", "jax"), ("jax", "cuda")])
def test_between_pytorch_and_jax_on_a_gpu(tmp_path, prefill, decode):
    """The receiver's log-probabilities after the hand-off are those that it gives when it reads the prompt itself.

    In float32: with random weights, a prompt changes them little more than bfloat16's rounding does.
    """
    flags = write_config("0.8B", tmp_path), "--random-weights", "--no-dashboard", "--speculate=off"
    limits = "--worker-memory=10GiB", "--max-requests=1", "--max-context=512", "--dtype=float32"
    prompt, sampling = prompt_of(300), Sampling(max_tokens=12, temperature=0, logit_bias={7: 100}, logprobs=0)
    with Served(*flags, *limits, "--prefill", prefill, "--decode", decode, ALWAYS, JAX_PLATFORMS="") as served:
        served.wait_for("Ready")
        assert all("NVIDIA" in worker.device for worker in served.client.status().workers)
        moved, other = (served.client.generate(tokens, sampling) for tokens in (prompt, prompt_of(300, seed=1)))
    with Served(*flags, *limits, "--colocated", decode, JAX_PLATFORMS="") as served:
        served.wait_for("Ready")
        local = served.client.generate(prompt, sampling)
    assert moved.route.handoff_bytes and not local.route.handoff_bytes

    def distance(one, another):
        return max(abs(a.logprob - b.logprob) for a, b in zip(one.logprobs[1:], another.logprobs[1:], strict=True))

    print(f"{distance(moved, local):.1e} from a local prefill; {distance(moved, other):.4f} from another prompt")
    assert distance(moved, local) < distance(moved, other) / 100


@pytest.mark.slow
def test_between_frameworks_through_the_whole_service():
    flags = "--model=demo", "--temperature=0.8", "--seed=3", "--max-tokens=40", "--speculate=mtp:2"
    plain, mixed = (
        baton("generate", "def main(", *flags, *workers) for workers in (PAIR, ("--prefill=jax", "--decode=mlx"))
    )
    assert "prefill-jax-0 → state store → decode-mlx-0" in mixed.stderr
    assert mixed.stdout == plain.stdout


def one_line(result):
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_taken_port(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = one_line(baton("serve", "demo", "--port", 0, "--http-port", 0, flag, port))
    assert f"port {port} on 127.0.0.1 is taken; choose another with {flag}" in line


def test_a_degree_that_does_not_divide_the_heads():
    line = one_line(baton("serve", "demo", "--port", 0, "--http-port", 0, "--tensor-parallel", 3))
    assert "3 does not divide the model's 4 linear-attention value heads" in line


@pytest.mark.parametrize("status", [403, 404, None])
def test_a_refused_download(tmp_path, status):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port if status else free_port()}"
        line = one_line(baton("generate", "hi", "--model", "some/model", HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path)))
        hub.shutdown()
    assert "cannot download some/model" in line and str(status or "") in line


def test_no_server():
    assert "the server at 127.0.0.1" in one_line(baton("status", "--server", f"127.0.0.1:{free_port()}"))


@pytest.mark.slow
def test_a_worker_that_cannot_load_ends_serve_with_its_error():
    with Served("demo", "--worker-memory=1MB", "--no-dashboard") as served:
        assert served.process.wait(timeout=400) == 1
        assert re.search("error: worker colocated-cpu-0 could not start: .*memory", served.log), served.log


@pytest.mark.slow
def test_a_missing_gpu_is_an_error():
    result = baton("generate", "a", "--model", "demo", "--prefill", "cuda", "--decode", "cpu", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and "the cuda back end cannot run" in result.stderr
