"""Two workers and a real store between them."""

import pytest
import torch

from baton_protos.v1.snapshot_pb2 import Manifest
from baton_protos.v1.worker_pb2 import Progress
from baton_store.snapshot.codec import size_bound
from tests.support import checkpoints
from tests.support.engines import BACKENDS, TRITON_BACKEND, Worker, hand_off, prompt_of, runner_for, sampler
from tests.support.oracle import oracle_for

OPTIONS = {
    "temperature": {"temperature": 0.8},
    "top_k": {"temperature": 1.5, "top_k": 5},
    "top_p": {"temperature": 1, "top_p": 0.5},
    "min_p": {"temperature": 1, "min_p": 0.3},
    "repetition_penalty": {"repetition_penalty": 2},
    "presence_penalty": {"presence_penalty": -2},
    "frequency_penalty": {"frequency_penalty": -1},
    "logit_bias": {"logit_bias": {3: 2.5, 4: 2.5}},
    "min_tokens": {"min_tokens": 6, "stop_token_ids": [3], "logit_bias": {3: 100}},
    "logprobs": {"logprobs": 2},
}


@pytest.fixture(params=BACKENDS)
def pair(request, hybrid, store):
    with (
        Worker(runner_for(hybrid, request.param), store) as prefill,
        Worker(runner_for(hybrid, request.param, copy=1), store) as decode,
    ):
        yield prefill, decode


@pytest.mark.parametrize("length", [1, 2, 3, 63, 64, 65, 700])
def test_into_an_idle_worker(hybrid, pair, length):
    answer = hand_off(*pair, prompt_of(length), sampler())
    oracle_for(hybrid).check(answer.prompt, answer.whole)
    assert answer.imported == {
        "delta.conv": 2 * 3 * (2 * 2 * 16 + 6 * 24) * 4,
        "delta.recurrent": 2 * 6 * 16 * 24 * 4,
        "attention.kv": length * 2 * 2 * 32 * 4,
    }


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("speculate", ["off", "mtp:3"])
def test_into_a_worker_with_eight_streams(hybrid, store, backend, speculate):
    with (
        Worker(runner_for(hybrid, backend, speculate), store) as prefill,
        Worker(runner_for(hybrid, backend, speculate, copy=1), store) as decode,
    ):
        exported = [prefill.prefill(prompt_of(length), sampler()) for length in (1, 40, 100)]
        streams = [decode.start(prompt_of(5, seed), sampler(100)) for seed in range(8)]
        decode.wait(streams[-1], tokens=2)
        arrivals = [decode.wait(answer) for answer in [decode.resume(earlier) for earlier in exported]]
        assert all(answer.imported for answer in arrivals)
        for answer in arrivals + streams:
            oracle_for(hybrid).check(answer.prompt, decode.wait(answer).whole)


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_works_across_two_workers_as_on_one(hybrid, pair, option):
    prompt, settings = prompt_of(20), sampler(20, seed=-(2**40), **OPTIONS[option])
    alone, moved = pair[0].run(prompt, settings), hand_off(*pair, prompt, settings)
    assert (moved.whole, moved.end) == (alone.tokens, alone.end)
    assert [list(entry.top_token_ids) for entry in moved.logprobs] == [
        list(e.top_token_ids) for e in alone.logprobs[1:]
    ]
    oracle_for(hybrid).check(prompt, alone.tokens, settings)


def test_a_first_token_that_ends_the_answer_leaves_no_state(pair, store):
    one = pair[0].prefill(prompt_of(9), sampler(1))
    stopped = pair[0].prefill(prompt_of(9), sampler(stop_token_ids=one.tokens))
    assert (len(one.tokens), one.end, stopped.tokens, stopped.end) == (1, Progress.LENGTH, one.tokens, Progress.STOP)
    assert store.status().blobs == 0


def test_between_back_ends_and_page_sizes(hybrid, store):
    with (
        Worker(runner_for(hybrid, "cpu", page_tokens=128), store) as plain,
        Worker(runner_for(hybrid, TRITON_BACKEND), store) as triton,
    ):
        for prefill, decode, length in ((plain, triton, 150), (triton, plain, 20)):
            answer = hand_off(prefill, decode, prompt_of(length), settings := sampler(4, temperature=1, seed=5))
            oracle_for(hybrid).check(answer.prompt, answer.whole, settings)


def test_a_snapshot_fits_the_room_that_its_bound_reserves(hybrid, pair, store):
    fixed, per_token = size_bound(pair[0].engine.runner.schema)
    for length in (1, 65, 1000):
        store.reserve(key := f"exact {length}", fixed + per_token * length + sampler().ByteSize(), 60)
        assert not pair[0].run(prompt_of(length), sampler(), export_key=key).error


def test_an_older_snapshot_saves_part_of_the_work(hybrid, pair):
    prefill, decode = pair
    exported, whole = prefill.prefill(prompt_of(30), sampler(20)), prefill.run(prompt_of(30), sampler(20))
    answer = decode.run(exported.prompt, sampler(20), generated=whole.tokens[:9], import_key=exported.job.export_key)
    assert answer.imported and answer.whole == whole.tokens


def flip_a_bit(manifest, store_server):
    blobs, digest = store_server._shard._memory.blobs, manifest.blobs[-1].digest
    blobs[digest] = bytes([blobs[digest][0] ^ 1]) + blobs[digest][1:]


DAMAGE = {
    "is damaged": flip_a_bit,
    "has no blob": lambda manifest, _: setattr(manifest.blobs[0], "digest", bytes(32)),
    "wrong place, axes or dtype": lambda manifest, _: setattr(manifest.blobs[0].axes[0], "size", 2**31),
    "blobs of": lambda manifest, _: manifest.blobs.pop(),
    "do not fit its axes": lambda manifest, _: setattr(manifest.blobs[0], "digest", manifest.blobs[-1].digest),
    "has format 2": lambda manifest, _: setattr(manifest, "format_version", 2),
    "other tokens": lambda manifest, _: manifest.tokens.reverse(),
    "outside the vocabulary": lambda manifest, _: manifest.drafts.append(10**6),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_damaged_snapshot_is_never_used(hybrid, pair, store, store_server, complaint, caplog):
    prefill, decode = pair
    exported = prefill.prefill(prompt_of(90), sampler())
    manifest = Manifest.FromString(store.manifest(exported.job.export_key))
    DAMAGE[complaint](manifest, store_server)
    store.publish(exported.job.export_key, manifest.SerializeToString())

    answer = decode.wait(decode.resume(exported))
    assert answer.imported == {} and complaint in caplog.text
    oracle_for(hybrid).check(answer.prompt, answer.whole)


@pytest.mark.parametrize("difference", ["one weight", "rope_theta"])
def test_a_snapshot_from_another_model_is_never_used(tmp_path, store, difference, caplog):
    ours, theirs = (checkpoints.write_text_model(tmp_path / name, "qwen3_5_text") for name in ("ours", "theirs"))
    if difference == "rope_theta":
        checkpoints.edit_json(theirs / "config.json", lambda config: config["rope_parameters"].update(rope_theta=9e3))
    else:
        checkpoints.edit_tensors(
            theirs / "model.safetensors", lambda tensors: tensors["lm_head.weight"][-1, -1].add_(torch.tensor(1e-3))
        )
    with Worker(runner_for(theirs), store) as prefill, Worker(runner_for(ours), store) as decode:
        answer = decode.wait(decode.resume(prefill.prefill(prompt_of(30), sampler())))
    assert answer.imported == {} and "other weights" in caplog.text
    assert answer.end == Progress.LENGTH


def test_a_lease_that_has_ended_costs_only_time(hybrid, pair):
    prefill, decode = pair
    exported = prefill.run(prompt_of(30), sampler(), export_key="never reserved")
    assert exported.end == Progress.EXPORTED and "has ended" in exported.error
    answer = decode.wait(decode.resume(exported))
    oracle_for(hybrid).check(answer.prompt, answer.whole)


def test_cancelling_during_a_transfer_frees_everything(hybrid, pair):
    prefill, decode = pair
    exported = prefill.prefill(prompt_of(500), sampler(1000))
    for _ in range(30):
        decode.engine.cancel(decode.resume(exported).job.id)
        prefill.engine.cancel(prefill.start(prompt_of(20), sampler(), export_key=prefill.lease()).job.id)
    answer = hand_off(prefill, decode, prompt_of(30), sampler())
    oracle_for(hybrid).check(answer.prompt, answer.whole)
