"""A snapshot of format 1, written by the first release, must go on opening. Never write this sample again."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from baton_protos.v1.snapshot_pb2 import Manifest
from baton_store.errors import SnapshotError
from baton_store.snapshot.codec import digest_of, match_blobs, parse_manifest
from baton_workers.checkpoint.locate import DEMO_FOLDER
from tests.support.engines import Worker, runner_for
from tests.support.oracle import oracle_for

SAMPLE = Path(__file__).parent.parent / "stored" / "snapshot-v1"
MANIFEST = (SAMPLE / "manifest.pb").read_bytes()


def test_it_resumes(store):
    manifest, contents = Manifest.FromString(MANIFEST), [path.read_bytes() for path in SAMPLE.glob("*.bin")]
    store.reserve("sample", 1 << 20, 60)
    store.put("sample", [(digest_of(data), data) for data in contents])
    store.publish("sample", MANIFEST)
    prompt, generated = manifest.tokens[: manifest.prompt_length], manifest.tokens[manifest.prompt_length :]
    with Worker(runner_for(DEMO_FOLDER, speculate="mtp:3"), store) as worker:
        answer = worker.run(
            prompt, manifest.sampler, generated=[*generated, manifest.pending_token], import_key="sample"
        )
    assert sum(answer.imported.values()) == sum(map(len, contents))
    oracle_for(DEMO_FOLDER).check(answer.prompt, answer.whole, manifest.sampler)


@given(st.integers(0, len(MANIFEST)), st.integers(0, 3), st.binary(max_size=5))
def test_a_mangled_manifest_is_refused_or_asks_for_no_more_than_its_tokens_need(start, removed, inserted):
    runner = runner_for(DEMO_FOLDER, speculate="mtp:3")
    try:
        manifest = parse_manifest(MANIFEST[:start] + inserted + MANIFEST[start + removed :], runner.fingerprint)
        parts = match_blobs(manifest, runner.schema)
    except SnapshotError:
        return
    for spec, span, blob in parts:
        assert blob is None or [(axis.name, axis.size) for axis in blob.axes] == list(spec.wire_axes(len(span)))
