"""Puts streamed answers together."""

from collections import defaultdict

from baton_protos.v1.inference_pb2 import GenerateResponse, ToolCall


class _Whole:
    def __init__(self) -> None:
        self._merged = GenerateResponse()  # Merging appends to lists but replaces strings, so those are kept apart.
        self._text: list[str] = []
        self._reasoning: list[str] = []

    def add(self, response: GenerateResponse) -> None:
        self._merged.MergeFrom(response)
        self._text.append(response.text)
        self._reasoning.append(response.reasoning)

    def finish(self) -> GenerateResponse:
        whole, pieces = self._merged, defaultdict[int, list[ToolCall]](list)
        for piece in whole.tool_calls:
            pieces[piece.index].append(piece)
        calls = [
            ToolCall(index=index, id=call[0].id, name=call[0].name, arguments="".join(p.arguments for p in call))
            for index, call in pieces.items()
        ]
        whole.ClearField("tool_calls")
        whole.tool_calls.extend(calls)
        whole.text, whole.reasoning = "".join(self._text), "".join(self._reasoning)
        return whole


class Answers:
    """Takes a stream's messages, and gives one message for each of its answers."""

    def __init__(self) -> None:
        self._wholes = defaultdict[int, _Whole](_Whole)

    def add(self, response: GenerateResponse) -> None:
        self._wholes[response.index].add(response)

    def finish(self) -> list[GenerateResponse]:
        return [self._wholes[index].finish() for index in sorted(self._wholes)]
