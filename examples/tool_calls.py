"""Has the model call a function, and gives it the result. Start `baton serve demo` first."""

import os
from typing import Any, Literal

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel


class Forecast(BaseModel):
    """Tomorrow's weather in a city."""

    city: Literal["Lima", "Oslo"]


client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
model, tools = client.models.list().data[0].id, [pydantic_function_tool(Forecast)]
messages: list[Any] = [{"role": "user", "content": "Will it rain in Oslo tomorrow?"}]

# A capable model needs no more than the default, tool_choice="auto".
asked = client.chat.completions.create(
    model=model, messages=messages, tools=tools, tool_choice="required", parallel_tool_calls=False
)
messages.append(asked.choices[0].message)
for call in messages[-1].tool_calls:
    forecast = Forecast.model_validate_json(call.function.arguments)
    print(f"The model calls {forecast!r}")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Rain all day in {forecast.city}."})

answer = client.chat.completions.create(model=model, messages=messages, tools=tools, max_completion_tokens=40)
print(answer.choices[0].message.content)
