"""OpenAI's API, through its own client."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from stageline.common.generation import Question
from stageline.common.waiting import Wait
from stageline.server.http.openai import Completion
from tests.support.decoders import chat_ids, plain_loop, text_of, write_decoder
from tests.support.observe import counted, eventually, metric, paused, pids
from tests.support.serving import HTTP, Server, write_config

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls completions

HELLO = [{"role": "user", "content": "día"}]
CONTEXT = 4096
STAGES = """
import numpy as np
def embed(text):
    if "bad" in text:
        raise RuntimeError("no")
    return {"vector": np.float32([[len(each), len(text), 0.1] for each in text])}
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("decoder"), layers=1, context=CONTEXT)


@pytest.fixture(scope="module")
def server(tmp_path_factory, path):
    folder = tmp_path_factory.mktemp("openai")
    (folder / "token").write_text("secret")
    (folder / "stages.py").write_text(STAGES)
    talks = {"name": "tiny", "model": str(path), "generate": {"max_sequences": 1}}
    embeds = {
        "name": "vectors",
        "stages": [{"python": "stages.py:embed"}],
        "sample": {"text": ["a"]},
    }
    configs = [talks | {"server": HTTP}, embeds | {"server": {"token_file": "token"}}]
    with closing(Server(folder, configs)) as started:
        yield started.ready()


def connect(server, key="secret"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=direct
    )


@pytest.fixture
def client(server):
    with connect(server) as connected:
        yield connected


def chat(client, messages=HELLO, **options):
    options = {"model": "tiny", "temperature": 0, "max_tokens": 12} | options
    return client.chat.completions.create(messages=messages, **options)


def said(completion):
    return completion.choices[0].message.content


def test_a_chat_is_the_plain_loops_whole_or_streamed(client, path):
    right = text_of(plain_loop(path, prompt := chat_ids(HELLO), 12))
    whole = chat(client)
    type(whole).model_validate(whole.to_dict())
    assert (said(whole), whole.choices[0].finish_reason, whole.model) == (right, "length", "tiny")
    counts = {"prompt_tokens": len(prompt), "completion_tokens": 12}
    assert whole.usage.to_dict() == counts | {"total_tokens": len(prompt) + 12}
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert "".join(each.choices[0].delta.content for each in chunks) == right
    assert chunks[0].choices[0].delta.role == "assistant" and len(chunks) == 12
    assert chunks[-1].choices[0].finish_reason == "length"
    assert last.usage == whole.usage and not last.choices
    stopped = chat(client, stop=right[6:8])
    assert said(stopped) == right.partition(right[6:8])[0]
    assert stopped.choices[0].finish_reason == "stop"


def test_completions_take_text_or_ids_and_16_tokens_by_default(client, path):
    right = text_of(plain_loop(path, "Hello", 16))
    for prompt in "Hello", ["Hello"], list(b"Hello"), [list(b"Hello")]:
        whole = client.completions.create(model="tiny", prompt=prompt, temperature=0)
        assert whole.choices[0].text == right and whole.usage.prompt_tokens == 5
    chunks = client.completions.create(model="tiny", prompt="Hello", temperature=0, stream=True)
    assert "".join(each.choices[0].text for each in chunks) == right


def test_a_seed_gives_what_it_gives_in_python(client, server):
    answers = [said(chat(client, temperature=3, seed=seed)) for seed in (1, 1, 2)]
    native = server.client(pipeline="tiny", token="secret")
    tokens = native.generate(HELLO, max_tokens=12, temperature=3, seed=1)
    assert answers[0] == answers[1] == "".join(each.text for each in tokens) != answers[2]


def test_what_clients_send_unasked_changes_nothing(client):
    earlier = chat(client).choices[0].message
    plain = [{"role": "system", "content": "a"}, {"role": "assistant", "content": earlier.content}]
    usual = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}]},
        earlier.model_dump(),
    ]
    neutral = {"n": 1, "frequency_penalty": 0.0, "logprobs": False, "tools": [], "user": "u"}
    limits = {"max_tokens": None, "max_completion_tokens": 12}
    assert said(chat(client, usual, **neutral, **limits)) == said(chat(client, plain))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"n": 2}, "`n`"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"extra_body": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"extra_body": {"ignore_eos": "false"}}, "true or false"),
        ({"max_completion_tokens": 5}, "differ"),
        ({"max_tokens": CONTEXT, "stream": True}, "context"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": True}, "temperature"),
        ({"messages": []}, "empty"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text"),
        ({"messages": [{"role": "user", "content": "a", "name": "b"}]}, "name"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"model": "vectors"}, "no language model"),
    ],
)
def test_what_would_change_the_answer_is_refused(client, options, named):
    with pytest.raises(openai.BadRequestError, match=named) as failure:
        chat(client, **options)
    assert failure.value.type == "invalid_request_error"


def test_errors_are_the_clients_own_classes(client, server):
    with pytest.raises(openai.NotFoundError) as failure:
        chat(client, model="other")
    assert failure.value.code == "model_not_found"
    with connect(server, "guess") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    for options in {"prompt": ["a", "b"]}, {"prompt": "a", "logprobs": 0}, {"prompt": HELLO}:
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model="tiny", **options)


def test_a_client_that_hangs_up_frees_its_sequence(client, server):
    endless = {"max_tokens": None, "stream": True, "extra_body": {"ignore_eos": True}}
    before = counted(server, "cancelled")
    worker = pids(server.client(pipeline="tiny", token="secret"))[0]
    with chat(client, **endless) as stream:
        next(stream)
        with paused(worker):
            with pytest.raises(openai.RateLimitError):
                chat(client, stream=True, extra_query={"timeout": 0.05})
            stream.close()
            eventually(lambda: metric(server.metrics(), "sequences") == 0)
    assert counted(server, "cancelled") == before + 1


def test_a_stream_that_fails_says_so(serve, path):
    keys = {"generate": {}, "server": HTTP, "shutdown": {"drain_timeout": 0}}
    server = serve({"name": "tiny", "model": str(path)} | keys)
    worker = pids(server.client())[0]
    with connect(server) as client:
        stream = chat(client, max_tokens=None, stream=True, extra_body={"ignore_eos": True})
        with paused(worker), pytest.raises(openai.APIError, match="did not finish"):
            server.process.terminate()
            list(stream)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 3}])
def test_each_text_gets_its_own_vector_in_order(client, options):
    texts = ["x" * size for size in range(50)]
    data = client.embeddings.create(model="vectors", input=texts, **options).data
    assert [(e.index, e.embedding) for e in data] == [
        (i, [i, 1, pytest.approx(0.1)]) for i in range(50)
    ]
    assert client.embeddings.create(model="vectors", input="día").data[0].embedding[0] == 3


def test_the_vectors_of_one_reply_are_all_from_one_version(serve, tmp_path):
    def config(version):
        text = f"import numpy as np\ndef embed(text): return {{'v': np.float32([{version}])}}"
        (file := tmp_path / f"v{version}.py").write_text(text)
        return {"stages": [{"python": f"{file}:embed"}], "sample": {"text": "a"}, "server": HTTP}

    server = serve(config(1))
    admin = server.client()
    with connect(server) as client, ThreadPoolExecutor() as threads:
        with paused(pids(admin)[0]):
            reply = threads.submit(client.embeddings.create, model="pipeline", input=["a"] * 20)
            eventually(lambda: metric(server.metrics(), "requests_in_flight"))
            write_config(server.log.parent, config(2))
            threads.submit(admin.reload)
            eventually(lambda: counted(server, "ok"))
        assert [each.embedding for each in reply.result().data] == [[2]] * 20


def test_embeddings_refuse_what_they_cannot_do(client):
    assert [each.id for each in client.models.list()] == ["tiny", "vectors"]
    assert client.models.retrieve("tiny").id == "tiny"
    for options in {"input": []}, {"input": [[1, 2]]}, {"dimensions": 2}, {"model": "tiny"}:
        with pytest.raises(openai.BadRequestError):
            client.embeddings.create(**{"model": "vectors", "input": "a"} | options)
    with pytest.raises(openai.InternalServerError, match="no"):
        client.embeddings.create(model="vectors", input=["a", "bad"] * 20)


def test_a_stream_that_is_closed_before_its_first_event_frees_its_sequence(start, path):
    pipeline = start({"model": str(path), "generate": {}})
    completion = Completion(pipeline._engine, Question.of("a", ignore_eos=True), Wait())
    completion.streamed(with_usage=False).events.close()
    eventually(lambda: counted(pipeline, "cancelled") == 1)
