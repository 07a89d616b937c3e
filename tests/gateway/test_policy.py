from baton.cluster.config import default_groups
from baton.router.policy import Disaggregate, Load, Role, choose_decoder, choose_prefiller

AUTO, ALWAYS = Disaggregate.AUTO, Disaggregate.ALWAYS


def worker(role, **load):
    return Load(role, Role(role), **{"ready": True, "slots": 10} | load)


def test_the_decoder_with_the_largest_share_free():
    small, large = worker("decode", requests=2), worker("colocated", slots=100, requests=10)
    assert choose_decoder([worker("prefill"), worker("decode", ready=False), small, large]) is large
    assert choose_decoder([worker("prefill"), worker("decode", requests=10)]) is None


def test_the_prefiller_with_the_least_to_read():
    free = worker("prefill", unread_tokens=5)
    loads = [worker("prefill", ready=False), worker("prefill", unread_tokens=900), free]
    assert choose_prefiller(loads, worker("decode", requests=1), AUTO) is free


def test_when_a_decoder_reads_the_prompt_itself():
    backed_up = worker("prefill", unread_tokens=50_000)
    for decoder in (worker("decode", requests=1), worker("colocated", requests=5)):
        assert choose_prefiller([backed_up], decoder, AUTO) is None
        assert choose_prefiller([backed_up], decoder, ALWAYS) is backed_up
    assert choose_prefiller([backed_up], worker("decode", requests=2), AUTO) is backed_up


def test_default_workers():
    def flags(*hardware):
        return " ".join(map(str, default_groups(*hardware)))

    assert flags(0, AUTO) == "--colocated cpu:1"
    assert flags(1, ALWAYS) == "--prefill cuda:1 --decode cuda:1"
    assert flags(8, AUTO) == "--prefill cuda:2 --decode cuda:6"
