"""16 streams of SmolLM2-135M in 4 bits through the `openai` client, against llama-server.

Stageline has the layout that `stageline plan` finds. Both share the two cores with the client.
Prompts are 32 random tokens, and their time counts.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

import openai
import yaml

from benchmarks.answers import draw
from benchmarks.isolation import isolate
from benchmarks.peers import llama
from benchmarks.rounds import interleave, ratio, use_two_cores
from benchmarks.served import serving
from benchmarks.workloads import smollm

STREAMS, PROMPT, ANSWER, CONTEXT = 16, 32, 128, 256
HTTP = "127.0.0.1:8000"


def planned(folder: Path) -> dict:
    limits = "--max-sequences", STREAMS, "--max-context", CONTEXT
    arguments = "plan", smollm(), "--devices", "cpu,cpu", *limits, "-o", folder / "plan.yaml"
    subprocess.run([sys.executable, "-m", "stageline.cli", *map(str, arguments)], check=True)
    return yaml.safe_load((folder / "plan.yaml").read_text()) | {"model": smollm(), "name": "model"}


def tokens_a_second(client: openai.OpenAI, seeds: Iterator[int]) -> float:
    def answer(prompt: list[int]) -> None:
        *_, last = client.completions.create(
            model="model",
            prompt=prompt,
            max_tokens=ANSWER,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        if (last.usage.prompt_tokens, last.usage.completion_tokens) != (PROMPT, ANSWER):
            raise SystemExit(f"an answer has {last.usage}")

    began = time.monotonic()
    with ThreadPoolExecutor(STREAMS) as threads:
        list(threads.map(answer, draw(STREAMS, PROMPT, next(seeds))))
    return STREAMS * ANSWER / (time.monotonic() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    use_two_cores()
    isolate(lambda: (smollm(), llama.install()))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        enter, contenders = stack.enter_context, {}
        enter(serving(planned(Path(folder)) | {"server": {"http": HTTP}}))
        addresses = {"Stageline": HTTP}
        for flash in "on", "off":
            server = llama.http_server(STREAMS, CONTEXT, "--flash-attn", flash)
            addresses[f"llama-server, flash attention {flash}"] = enter(server)
        for name, address in addresses.items():
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="-", http_client=direct)
            contenders[name] = partial(tokens_a_second, enter(client), count())
        for warm_up in contenders.values():
            warm_up()
        rates = interleave(contenders, rounds)
    for name, own in rates.items():
        print(f"{name}: {statistics.median(own):.0f} tokens a second")
    ours, *theirs = rates.values()
    print(f"{ratio(ours, max(theirs, key=statistics.median))} of the better one (target: 0.85x)")


if __name__ == "__main__":
    main()
