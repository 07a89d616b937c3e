"""A worker's own gRPC port, as a gateway uses it."""

import queue

import grpc
import pytest
from google.protobuf.empty_pb2 import Empty

from baton_protos.v1.snapshot_pb2 import Manifest
from baton_protos.v1.worker_pb2 import Command, Export, Job, Progress
from baton_protos.v1.worker_pb2_grpc import WorkerStub
from baton_store.access import StoreAccess
from baton_workers.config import EngineConfig, Speculation
from baton_workers.service import WorkerServer
from tests.support.engines import sampler
from tests.support.programs import eventually

ENDLESS = Command(start=Job(id="job", tokens=[1, 2], prompt_length=2, sampler=sampler(4000)))


@pytest.fixture
def worker(hybrid, store_server):
    server = WorkerServer(
        "worker",
        "decode",
        EngineConfig(hybrid, speculation=Speculation.parse("mtp:2")),
        StoreAccess((store_server.address,)),
    )
    with grpc.insecure_channel(server.address) as channel:
        stub = WorkerStub(channel)
        eventually(lambda: stub.Describe(Empty()).status.state == "ready")
        yield stub
    server.close()


def session(worker, first):
    commands = queue.SimpleQueue()
    commands.put(first)
    call = worker.Session(iter(commands.get, None))
    return commands, (report for report in call if report.progress), call


def test_a_running_job_is_exported_with_exactly_the_tokens_that_it_reported(worker, store):
    commands, reports, _ = session(worker, ENDLESS)
    heard = list(next(reports).progress)
    store.reserve("key", 1 << 24, 60)
    commands.put(Command(export=Export(job_id="job", key="key")))
    while heard[-1].end == Progress.RUNNING:
        heard += next(reports).progress
    commands.put(None)

    manifest = Manifest.FromString(store.manifest("key"))
    assert [*manifest.tokens, manifest.pending_token] == [1, 2, *(token for each in heard for token in each.token_ids)]
    assert (heard[-1].end, len(manifest.drafts)) == (Progress.EXPORTED, 2)


def test_a_gateway_that_goes_takes_its_jobs_with_it(worker):
    commands, reports, call = session(worker, ENDLESS)
    next(reports)
    other_commands, other_reports, _ = session(worker, ENDLESS)
    assert next(other_reports).progress[0].error == "its id is taken"

    call.cancel()
    eventually(lambda: not worker.Describe(Empty()).status.used_slots)
    assert worker.Describe(Empty()).status.generated_tokens < 4000
    commands.put(None), other_commands.put(None)
