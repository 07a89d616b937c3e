"""What the gateway knows of the model: everything but its weights."""

from dataclasses import dataclass
from pathlib import Path

from baton.errors import BatonError
from baton.gateway.sampling import check_ranges
from baton.gateway.vocabulary import Vocabulary
from baton_protos.v1.inference_pb2 import Sampling
from baton_workers.checkpoint.settings import Settings
from baton_workers.engine.grammar import Grammars
from baton_workers.errors import SetupError
from baton_workers.models.families import text_settings

NO_TOKENIZER = "this model has no tokenizer.json, so it serves token ids only"


@dataclass(frozen=True)
class ServedModel:
    name: str
    vocab_size: int
    vocabulary: Vocabulary | None
    stop_tokens: frozenset[int]
    defaults: Sampling
    grammars: Grammars

    @classmethod
    def read(cls, name: str, folder: Path) -> "ServedModel":
        config = Settings.read(folder / "config.json")
        generation = Settings.read(folder / "generation_config.json", optional=True)
        text, vocabulary = text_settings(config), Vocabulary.read(folder)
        vocab_size = text.size("vocab_size")

        # Checkpoints disagree about where the token that ends a chat turn is named, so take them all.
        named = [settings.values.get("eos_token_id") for settings in (config, text, generation)]
        ids = [id for entry in named for id in (entry if isinstance(entry, list) else [entry])]
        ids.append(vocabulary.eos if vocabulary else None)
        stop_tokens = frozenset(id for id in ids if isinstance(id, int) and 0 <= id < vocab_size)
        return cls(name, vocab_size, vocabulary, stop_tokens, _defaults(generation), Grammars(folder, vocab_size))


def _defaults(generation: Settings) -> Sampling:
    defaults = Sampling(
        temperature=generation.number("temperature", 1) if generation.flag("do_sample", True) else 0,
        top_p=generation.number("top_p", 1),
        top_k=int(min(max(generation.number("top_k", 0), 0), 2**31 - 1)),
        min_p=generation.number("min_p", 0),
        repetition_penalty=generation.number("repetition_penalty", 1),
    )
    try:
        check_ranges(defaults, generation.origin + ": ")
    except BatonError as error:
        raise SetupError(error.message) from None
    return defaults
