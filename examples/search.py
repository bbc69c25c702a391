"""Serves a search over HTTP: MiniLM shortlists documents, and a cross-encoder ranks those."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import onnx
import reranker

HERE = Path(__file__).parent
DOCUMENTS = [
    "Berlin has about 3.7 million inhabitants.",
    "Berlin is known for its museums and its night life.",
    "How many people visit Berlin each year is hard to say.",
    "Water boils at 100 degrees Celsius at sea level.",
    "Boil the pasta in salted water for nine minutes.",
    "Mount Everest rises 8,849 metres above sea level.",
    "Climbers reach the highest camp on Everest in May.",
    "The Danube flows through ten countries.",
    "Honey bees tell each other where flowers are by dancing.",
    "A leap year has 366 days.",
]
QUERIES = [
    "How many people live in Berlin?",
    "At what temperature does water boil?",
    "How high is Everest?",
    "How do bees communicate?",
]


def search(address: str, query: str) -> dict[str, list]:
    connection = HTTPConnection(address)
    connection.request("POST", "/infer", json.dumps({"query": query, "documents": DOCUMENTS}))
    with connection.getresponse() as response:
        return json.load(response)


def main() -> None:
    if not (model := HERE / "reranker.onnx").exists():
        onnx.save(reranker.build(), model)
    ports = [f"--{name}=127.0.0.1:0" for name in ("listen", "metrics", "http")]
    command = [sys.executable, "-m", "stageline.cli", "serve", HERE / "search.yaml", *ports]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            _, started, address = server.stdout.readline().strip().partition("http=http://")
            if not started:
                sys.exit("The server did not start.")
            with ThreadPoolExecutor() as threads:
                answers = threads.map(partial(search, address), QUERIES)
            for query, answer in zip(QUERIES, answers, strict=True):
                print(query)
                for document, score in zip(answer["best"], answer["scores"], strict=True):
                    print(f"{score:7.1f}  {document}")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
