"""All the work on a request before it is routed: checks, the template, tokens and the grammar. Runs in a thread."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton.errors import invalid
from baton.gateway.chat_prompt import ChatPrompt
from baton.gateway.config import GatewayConfig
from baton.gateway.conversation import Conversation
from baton.gateway.grammar import compile_grammar
from baton.gateway.limits import MAX_TOKENIZED, ContextExceededError, check_count
from baton.gateway.parser import CALL, THINK, THINK_END, Parser, Reasoning
from baton.gateway.sampling import check_ids, check_sampling, resolve
from baton.gateway.served_model import NO_TOKENIZER, ServedModel
from baton.gateway.tools import Tools
from baton.gateway.vocabulary import Vocabulary
from baton_protos.v1.inference_pb2 import Chat, GenerateRequest, Sampling, TokenizeRequest
from baton_protos.v1.snapshot_pb2 import Sampler


@dataclass(frozen=True)
class Prepared:
    """One prompt, ready to be answered any number of times."""

    tokens: list[int]
    sampler: Sampler
    boundaries: Sequence[int] = ()
    reasoning: Reasoning = Reasoning.NONE
    tools: Tools | None = None
    call_format: str = ""

    def parser(self) -> Parser | None:
        plain = self.reasoning is Reasoning.NONE and not self.tools
        return None if plain else Parser(self.reasoning, self.tools, self.call_format)


class Preparer:
    """Methods raise BatonError."""

    def __init__(self, model: ServedModel, config: GatewayConfig) -> None:
        self._model = model
        template = self._template = model.vocabulary.template if model.vocabulary else None
        self.parses_reasoning = bool(template and template.mentions(THINK_END) and config.reasoning_parser != "off")
        self.call_format, self._template_knows_tools = "", False
        if template:
            chosen = config.tool_parser != "auto"
            self._template_knows_tools = template.reads("tools") and (chosen or template.mentions(CALL))
            found = "qwen" if template.mentions("<function=") else "hermes"
            # Tools that the gateway writes into the prompt itself are in Hermes's format.
            self.call_format = (config.tool_parser if chosen else found) if self._template_knows_tools else "hermes"

    def prepare(self, request: GenerateRequest, context: int) -> list[Prepared]:
        sampling, field = request.sampling, request.WhichOneof("input")
        check_sampling(sampling, self._model.vocab_size)
        if sampling.stop:
            self.vocabulary("sampling.stop")
        if field is None:
            raise invalid("the request needs one of prompt, tokens and chat")
        if field == "chat":
            return [self._chat(request.chat, sampling, context)]

        prompts: dict[str, str | Sequence[int]]
        if field == "batch":
            prompts = {f"batch.prompts[{index}]": text for index, text in enumerate(request.batch.prompts)}
            prompts |= {f"batch.tokens[{index}]": tokens.ids for index, tokens in enumerate(request.batch.tokens)}
            if not prompts:
                raise invalid("batch is empty")
        else:
            prompts = {field: request.prompt if field == "prompt" else request.tokens.ids}
        grammar = compile_grammar(sampling, None, self.call_format, self._model, after_reasoning=False)
        tokenised = [self._tokens(name, prompt, context) for name, prompt in prompts.items()]
        return [Prepared(tokens, self._sampler(sampling, tokens, context, grammar)) for tokens in tokenised]

    def tokenize(self, request: TokenizeRequest) -> list[int]:
        field = request.WhichOneof("input") or "prompt"
        vocabulary, chat = self.vocabulary(field), self._chat_prompt(request.chat)[0] if field == "chat" else None
        if not vocabulary.is_surely_longer(chat.text if chat else request.prompt, MAX_TOKENIZED):
            tokens = chat.tokens() if chat else vocabulary.encode(request.prompt)
            if len(tokens) <= MAX_TOKENIZED:
                return tokens
        raise invalid(f"{field} has more than {MAX_TOKENIZED} tokens")

    def detokenize(self, tokens: Sequence[int]) -> str:
        check_count("tokens", tokens, MAX_TOKENIZED)
        check_ids("tokens", tokens, self._model.vocab_size)
        return self.vocabulary("tokens").spell(list(tokens))

    def vocabulary(self, needed_by: str) -> Vocabulary:
        if not self._model.vocabulary:
            raise invalid(f"{needed_by}: {NO_TOKENIZER}")
        return self._model.vocabulary

    def _chat(self, chat: Chat, sampling: Sampling, context: int) -> Prepared:
        prompt, tools = self._chat_prompt(chat)
        self._check_characters("chat", prompt.text, context)
        tokens = self._tokens("chat", prompt.tokens(), context)
        is_open = prompt.header.rstrip().endswith(THINK)
        grammar = compile_grammar(sampling, tools, self.call_format, self._model, after_reasoning=is_open)
        sampler = self._sampler(sampling, tokens, context, grammar)
        if grammar and is_open:
            if (end := self.vocabulary("chat").tags.get(THINK_END)) is None:
                raise invalid(f"chat: this model has no {THINK_END} token, so a bound answer needs its thinking off")
            sampler.grammar_after = end

        reasoning = Reasoning.NONE
        if self.parses_reasoning and is_open:
            reasoning = Reasoning.OPEN
        elif self.parses_reasoning and THINK_END not in prompt.header:
            reasoning = Reasoning.POSSIBLE
        return Prepared(tokens, sampler, prompt.boundaries(tokens), reasoning, tools, self.call_format)

    def _chat_prompt(self, chat: Chat) -> tuple[ChatPrompt, Tools | None]:
        vocabulary = self.vocabulary("chat")
        if not chat.messages:
            raise invalid("chat is empty")
        if not self._template:
            raise invalid("chat: this model has no chat template; send a prompt or tokens")
        tools = Tools.of(chat)
        conversation = Conversation.of(chat, self._template, self._template_knows_tools)
        return ChatPrompt(conversation, self._template, vocabulary), tools

    def _tokens(self, field: str, prompt: str | Sequence[int], context: int) -> list[int]:
        if isinstance(prompt, str):
            self._check_characters(field, prompt, context)
            prompt = self.vocabulary(field).encode(prompt) if prompt else []  # Rather than the start token alone.
        if not prompt:
            raise invalid(f"{field} is empty")
        if len(prompt) >= context:
            message = f"{field} has {len(prompt)} tokens; the context holds {context}, the answer included"
            raise ContextExceededError(message)
        check_ids(field, prompt, self._model.vocab_size)
        return list(prompt)

    def _check_characters(self, field: str, text: str, context: int) -> None:
        if self.vocabulary(field).is_surely_longer(text, context):
            message = f"{field} has {len(text)} characters, too many for the context of {context} tokens"
            raise ContextExceededError(message)

    def _sampler(self, sampling: Sampling, tokens: list[int], context: int, grammar: str) -> Sampler:
        sampler = resolve(sampling, self._model.defaults, self._model.stop_tokens, len(tokens), context)
        # A complete grammar allows nothing but a stop token.
        if grammar and sampler.min_tokens:
            raise invalid("sampling.min_tokens cannot go with structured output, which may have to end sooner")
        if grammar and not sampler.stop_token_ids:
            raise invalid("sampling.ignore_eos cannot go with structured output, which needs a stop token to end on")
        sampler.grammar = grammar
        return sampler
