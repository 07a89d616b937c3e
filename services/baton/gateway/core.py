"""The way of a request, whatever protocol it came by: check, tokenise, route, detokenise."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from baton.errors import invalid, unavailable
from baton.gateway.answer import Answer
from baton.gateway.config import GatewayConfig
from baton.gateway.sampling import check_count, check_ids, check_sampling, resolve
from baton.gateway.served_model import ServedModel
from baton.router.order import Order
from baton.router.router import Router
from baton_protos.v1.inference_pb2 import ClusterStatus, GenerateRequest, GenerateResponse, Route

MAX_REQUEST_BYTES = 16 << 20
MAX_REQUEST_ID_CHARACTERS = 256
MAX_MESSAGES = 10_000

_TOKENIZER_THREADS = 4
_NO_TOKENIZER = "this model has no tokenizer.json, so it serves token ids only"


class Gateway:
    def __init__(self, model: ServedModel, router: Router, config: GatewayConfig) -> None:
        self.config = config
        self._model = model
        self.router = router
        self._tokenizing = ThreadPoolExecutor(_TOKENIZER_THREADS, "tokenizer")

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateResponse, None]:
        """Raises BatonError. Closing the generator frees all that the request holds."""
        model, context = self._model, self.router.max_context
        if len(request.request_id) > MAX_REQUEST_ID_CHARACTERS:
            raise invalid(f"request_id must have at most {MAX_REQUEST_ID_CHARACTERS} characters")
        check_sampling(request.sampling, model.vocab_size)
        if request.sampling.stop and not model.vocabulary:
            raise invalid(f"sampling.stop: {_NO_TOKENIZER}")
        if not context:
            raise unavailable("the model is still loading")
        prompt = await self._prompt(request, context)
        sampler = resolve(request.sampling, model.defaults, model.stop_tokens, len(prompt), context)

        answer, route = Answer(request, prompt, model.vocabulary.decode if model.vocabulary else None), Route()
        async with aclosing(self.router.run(Order(uuid.uuid4().hex, prompt, sampler), route)) as reports:
            async for progress in reports:
                if (response := answer.add(progress)).finish_reason:
                    break
                yield response
        # Only now, so that a worker does not go on past a stop string while a slow client reads.
        response.route.CopyFrom(route)
        yield response

    async def status(self) -> ClusterStatus:
        status, vocabulary = await self.router.status(), self._model.vocabulary
        status.model, status.has_chat_template = self._model.name, bool(vocabulary and vocabulary.template)
        return status

    async def _prompt(self, request: GenerateRequest, context: int) -> list[int]:
        field = request.WhichOneof("input")
        if field is None:
            raise invalid("the request needs one of prompt, tokens and chat")
        tokens = request.tokens.ids if field == "tokens" else await self._tokenize(request, field, context)
        if not tokens:
            raise invalid(f"{field} is empty")
        if len(tokens) >= context:
            raise invalid(f"{field} has {len(tokens)} tokens; the context holds {context}, the answer included")
        check_ids(field, tokens, self._model.vocab_size)
        return list(tokens)

    async def _tokenize(self, request: GenerateRequest, field: str, context: int) -> list[int]:
        vocabulary, messages = self._model.vocabulary, request.chat.messages
        if not vocabulary:
            raise invalid(f"{field}: {_NO_TOKENIZER}")
        check_count("chat.messages", messages, MAX_MESSAGES)
        for index, message in enumerate(messages):
            if not message.role:
                raise invalid(f"chat.messages[{index}].role is empty")
        if not request.prompt and not messages:
            return []  # Rather than the start token alone.
        characters = len(request.prompt) + sum(len(message.role) + len(message.content) for message in messages)
        if characters > context * vocabulary.longest_token:
            raise invalid(f"{field} has {characters} characters, too many for the context of {context} tokens")
        return await asyncio.get_running_loop().run_in_executor(
            self._tokenizing,
            lambda: vocabulary.encode_chat(messages) if messages else vocabulary.encode(request.prompt),
        )
