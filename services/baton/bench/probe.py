"""The few requests before a run, which find out what the server takes and warm it up. None of them is measured."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from baton.bench.load import within
from baton.bench.server import Description, Failure, Question, Server
from baton.bench.workload import Form, History, Length, Turn, Wording, Workload, fitted, random_text, random_tokens
from baton_workers.errors import SetupError

_DESCRIBE_SECONDS = 20
_SAMPLE_WORDS = 16
_WARM_UP_TOKENS = 4


class Findings(NamedTuple):
    description: Description
    workload: Workload  # With its form chosen, and fitted to the context.
    wording: Wording


async def probe(server: Server, workload: Workload, free: Sequence[Length], timeout: float) -> Findings:
    try:
        description = await within(min(timeout, _DESCRIBE_SECONDS), server.describe())
        form, wording = await within(timeout, _choose_form(server, workload))
        workload = fitted(replace(workload, prompts=form), description.context, wording, free)
        turn = Turn("warm-up", workload.prompt_tokens, min(workload.output_tokens, _WARM_UP_TOKENS))
        prompt = History(workload, wording, "warm-up prefix").ask(turn)
        await within(timeout, server.ask(Question(prompt, turn.output_tokens, workload.temperature)))
    except Failure as failure:
        raise SetupError(str(failure)) from None
    return Findings(description, workload, wording)


async def _choose_form(server: Server, workload: Workload) -> tuple[Form, Wording]:
    forms = [workload.prompts]
    if workload.prompts is Form.AUTO:
        forms = [Form.CHAT, Form.TOKENS] if workload.turns > 1 else [Form.TOKENS, Form.CHAT]
    refusals = []
    for form in forms:
        try:
            return form, await (_try_chat(server) if form is Form.CHAT else _try_tokens(server, workload.turns))
        except Failure as failure:
            if not failure.refused:
                raise
            refusals.append(f"--prompts {form}: {failure}")
    raise SetupError(f"the server cannot take {'; nor '.join(refusals)}")


async def _try_tokens(server: Server, turns: int) -> Wording:
    answer = await server.try_out(Question(random_tokens("probe", 2), 1))
    if turns > 1 and not answer.token_ids:
        raise Failure("NO_TOKEN_IDS", "it does not return an answer's token ids, which the next turn needs", True)
    return Wording()


async def _try_chat(server: Server) -> Wording:
    """Two chats of different lengths tell the template's tokens from the words'."""

    def question(words: int) -> Question:
        return Question([{"role": "user", "content": random_text("probe", words)}], 1)

    short = (await server.try_out(question(1))).prompt_tokens
    long = (await server.ask(question(1 + _SAMPLE_WORDS))).prompt_tokens
    if not short or not long or long <= short:
        return Wording()
    tokens_per_word = (long - short) / _SAMPLE_WORDS
    return Wording(tokens_per_word, max(round(short - tokens_per_word), 0))
