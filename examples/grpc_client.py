"""Streams an answer over gRPC, and ranks sentences by likelihood. Start `baton serve demo` first."""

import os

from baton import Batch, Client, Sampling

with Client(os.environ.get("BATON_SERVER", "127.0.0.1:50051"), api_key=os.environ.get("BATON_API_KEY")) as client:
    for response in client.stream("The sea is", Sampling(max_tokens=20, temperature=0)):
        print(response.text, end="", flush=True)
    print(f"\n{response.route.prefill_worker} read the prompt.")

    sentences = ["This is the end of the file.", "File the of end the is this."]
    scored = client.complete(Batch(prompts=sentences), Sampling(max_tokens=0, prompt_logprobs=0))
    for sentence, answer in zip(sentences, scored, strict=True):
        print(f"{sum(token.logprob for token in answer.prompt_logprobs):.1f}  {sentence}")
