from baton.cluster.config import default_groups
from baton.cluster.hardware import Devices
from baton.router.policy import Demand, Disaggregate, Load, Role, choose

AUTO, ALWAYS = Disaggregate.AUTO, Disaggregate.ALWAYS

# Qwen3.5-9B, roughly.
H100 = {"tokens_per_second": 40_000, "step_seconds": 0.0065, "step_rows": 1, "bytes_per_second": 5e9}
MAC = {"tokens_per_second": 500, "step_seconds": 0.04, "step_rows": 1, "bytes_per_second": 1e9}


def worker(id, speeds=H100, **load):
    room = {"ready": True, "slots": 64, "max_context": 1 << 18, "free_tokens": 1 << 20}
    return Load(id, Role(id.split("-")[0]), **room | speeds | {"snapshot_bytes": (51_000_000, 33_000)} | load)


def chosen(*loads, length=8192, wanted=200, **demand):
    """The worker that reads the prompt, and the one that decodes."""
    choice = choose(loads, Demand(length, wanted, **demand))
    return choice and ((choice.prefiller or choice.decoder).id, choice.decoder.id)


def test_only_a_ready_decoder_with_room_is_chosen():
    unfit = worker("prefill"), worker("decode-1", ready=False), worker("decode-2", requests=64)
    assert chosen(*unfit, worker("decode-3", max_context=8200)) is None
    assert chosen(*unfit, worker("decode-3", MAC))[1] == "decode-3"


def test_equal_workers_share_the_load():
    loads = (
        worker("prefill-1", unread_tokens=900),
        worker("prefill-2"),
        worker("decode-1", requests=3),
        worker("decode-2"),
    )
    assert chosen(*loads) == ("prefill-2", "decode-2")


def test_a_mac_and_an_h100_are_not_equals():
    assert chosen(worker("prefill"), worker("decode-mac", MAC), worker("decode", requests=40)) == ("prefill", "decode")
    crowded = worker("decode", slots=256, requests=200)
    assert chosen(worker("prefill"), worker("decode-mac", MAC), crowded) == ("prefill", "decode-mac")


def test_a_worker_that_has_not_been_timed_is_tried():
    assert chosen(worker("colocated-1", requests=1), worker("colocated-2", {}))[1] == "colocated-2"


def test_a_worker_that_is_out_of_pages_comes_last():
    assert chosen(worker("colocated-1", free_tokens=100), worker("colocated-2", requests=1))[1] == "colocated-2"


def test_a_cached_prefix_outweighs_noise_and_a_short_queue_but_not_a_long_one():
    def reader(**load):
        other = worker("prefill-2")
        return chosen(worker("prefill-1", **load), other, worker("decode"), cached={"prefill-1": 8000}, mode=ALWAYS)[0]

    assert reader(unread_tokens=2000, tokens_per_second=30_000) == "prefill-1"
    assert reader(unread_tokens=20_000) == "prefill-2"


def test_the_store_is_used_only_when_fetching_is_quicker_than_reading():
    def from_store(speeds, cached=0, **load):
        demand = Demand(8192, 200, cached={"colocated": cached}, stored=8000)
        return choose([worker("colocated", speeds, **load)], demand).from_store

    assert from_store(H100) and from_store(MAC, cached=7900)
    assert not from_store(H100, bytes_per_second=1e8) and not from_store(H100, cached=7900)


def test_when_a_decoder_reads_the_prompt_itself():
    prefill, busy = worker("prefill"), worker("decode", requests=20)
    assert chosen(prefill, busy)[0] == "prefill"
    assert chosen(worker("prefill", ready=False), busy)[0] == "decode"
    assert chosen(prefill, worker("colocated"))[0] == "colocated"
    for case, demand in (
        ((worker("prefill", unread_tokens=500_000), busy), {}),
        ((worker("prefill", bytes_per_second=1e7), busy), {}),
        ((prefill, busy), {"length": 10}),
        ((prefill, busy), {"cached": {"decode": 8100}}),
    ):
        assert chosen(*case, **demand)[0] == "decode"
        assert chosen(*case, **demand, mode=ALWAYS)[0] == "prefill"


def test_a_snapshot_in_hand_needs_no_prefill_worker():
    assert chosen(worker("prefill"), worker("decode", requests=20), in_hand=True, mode=ALWAYS) == ("decode", "decode")


def test_default_workers():
    def flags(*hardware):
        return " ".join(map(str, default_groups(*hardware)))

    assert flags(Devices(gpus=1), AUTO) == "--colocated cuda:1"
    assert flags(Devices(tpus=4), AUTO) == "--prefill tpu:1 --decode tpu:3"
    assert flags(Devices(gpus=1), ALWAYS) == "--prefill cuda:1 --decode cuda:1"
    assert flags(Devices(gpus=8), AUTO) == "--prefill cuda:2 --decode cuda:6"
