"""A checkpoint that reasons and calls tools as Qwen3.5 does, and a gateway whose answers a test dictates."""

import asyncio
import json
import shutil
import subprocess
import threading
from concurrent.futures import Future
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import openai
from tokenizers import Tokenizer

from baton import Client
from baton.cluster.front import listen
from baton.gateway.config import GatewayConfig
from baton.gateway.core import Gateway
from baton.gateway.grpc_api import serving_grpc
from baton.gateway.http_api import serving_http
from baton.gateway.served_model import ServedModel
from baton_protos.v1.inference_pb2 import ClusterStatus
from baton_protos.v1.worker_pb2 import Progress
from tests.support import checkpoints
from tests.support.programs import require

THINK, THINK_END, CALL, CALL_END = range(258, 262)

_CALLS = {
    "qwen": (
        "<function={{ call.function.name }}>\n"
        "{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>\n"
        "{{ value | tojson if value is iterable and value is not string else value }}{{ '\\n' }}</parameter>\n"
        "{% endfor %}</function>"
    ),
    "hermes": "{{ call.function | tojson }}",
}
# Like Qwen's, it drops the reasoning of turns before the last question, and refuses a late system message.
_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}"
    "{% if m.role not in ['user', 'assistant', 'tool'] and (m.role != 'system' or not loop.first) %}"
    "{{ raise_exception('Unexpected role.') }}{% endif %}"
    "{{ m.role }}: "
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\nCALL\n</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}assistant: <think>\n"
    "{% if enable_thinking is false %}{{ '\\n' }}</think>\n\n{% endif %}{% endif %}"
)

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "metric": {"type": "boolean"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
QUESTION = [{"role": "user", "content": "Rain?"}]


def write_reasoner(folder, call_format="qwen", weights=None, special_tags=False):
    if weights:
        shutil.copytree(weights, folder, dirs_exist_ok=True)
    else:
        (folder / "config.json").write_text(json.dumps({"vocab_size": checkpoints.VOCAB}))
        checkpoints.write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    add = tokenizer.add_special_tokens if special_tags else tokenizer.add_tokens
    add(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("CALL", _CALLS[call_format]))
    return folder


def fetch(port, path, body=None, headers=(), method=None):
    """The status, headers and body of a plain HTTP request."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, dict(headers))
        response = connection.getresponse()
        return response.status, response.headers, response.read().decode()


def grpcurl(*arguments):
    program = require("grpcurl", "`brew install grpcurl`, or take a release from github.com/fullstorydev/grpcurl")
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def openai_client(port, key="none", scheme="http", verify=True):
    http = openai.DefaultHttpxClient(trust_env=False, verify=verify)
    return openai.OpenAI(base_url=f"{scheme}://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=http)


class ScriptedRouter:
    """Answers every order with `text`, `step` tokens a report. Then it stops, or does what `then` says."""

    ready, max_context = True, 1 << 20

    def __init__(self, vocabulary):
        self.on_readiness, self.drained, self._vocabulary = [], [], vocabulary
        self.running = self.reports = 0
        self.script("")

    def script(self, text, step=1, then=None):
        self._tokens, self._step, self._then, self.orders = self._vocabulary.encode(text), step, then, []

    async def run(self, order, route):
        self.orders.append(order)
        self.running += 1
        try:
            tokens, step, then = self._tokens, self._step, self._then
            while True:
                for start in range(0, len(tokens), step):
                    self.reports += 1
                    yield Progress(token_ids=tokens[start : start + step])
                    await asyncio.sleep(0)
                if then != "repeat":
                    break
            if isinstance(then, Exception):
                raise then
            if then is not None:
                await asyncio.shield(asyncio.wrap_future(then))
            yield Progress(token_ids=[checkpoints.END_OF_TURN], end=Progress.STOP)
        finally:
            self.running -= 1

    async def status(self):
        return ClusterStatus()

    async def drain(self, worker_id):
        self.drained.append(worker_id)


@contextmanager
def scripted(folder, **config):
    model, started, stop = ServedModel.read("test", folder), Future(), Future()
    router, listener = ScriptedRouter(model.vocabulary), listen("127.0.0.1", 0, "--http-port")
    gateway, http_port = Gateway(model, router, GatewayConfig(**config)), listener.getsockname()[1]

    async def metrics():
        return "up 1\n"

    async def serve():
        async with serving_grpc(gateway, "127.0.0.1", 0) as port, serving_http(gateway, listener, metrics):
            started.set_result((f"127.0.0.1:{port}", asyncio.get_running_loop()))
            await asyncio.wrap_future(stop)

    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    address, loop = started.result(60)
    try:
        with Client(address) as client, openai_client(http_port) as http:
            parts = {"router": router, "gateway": gateway, "loop": loop}
            yield SimpleNamespace(address=address, http_port=http_port, client=client, openai=http, **parts)
    finally:
        stop.set_result(None)
        thread.join()
