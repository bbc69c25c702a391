import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from stageline.pipeline import (
    ConfigError,
    InputError,
    PipelineFull,
    PipelineStopped,
    SequenceExpired,
    StageError,
)
from tests.support.decoders import (
    END,
    chat_ids,
    cut,
    plain_loop,
    text_of,
    through_end,
    write_decoder,
)
from tests.support.observe import eventually, metric, paused, pids
from tests.support.serving import Relay


def config_of(path, *stages, **generate):
    return {"model": str(path), "generate": generate, "stages": [*stages] or [{}]}


def ids(tokens):
    return [token.id for token in tokens]


def prompts(count, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(32, 127, n).tolist() for n in random.choice([1, 4, 30, 140], count)]


def check_mix(pipeline, path, count=12, during=lambda n: None):
    """Unequal prompts and answers, from more threads than there are places."""

    def ask(n, prompt):
        answer = []
        for token in pipeline.generate(prompt, max_tokens=4 + 7 * (n % 5)):
            answer.append(token.id)
            if len(answer) == 3:
                during(n)
        return answer

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, range(count), prompts(count)))
    assert answers == [plain_loop(path, p, 4 + 7 * (n % 5)) for n, p in enumerate(prompts(count))]


def rewrite(path, change):
    model = onnx.load(path)
    change(model.graph)
    onnx.save(model, path)


def head_weight(path):
    found = (w for w in onnx.load(path).graph.initializer if tuple(w.dims) == (64,))
    last = [*found][-1]
    return last.name, numpy_helper.to_array(last)


@pytest.mark.parametrize("family", ["fused", "plain"])
def test_any_mix_of_sequences_gives_the_plain_loops_tokens_through_kills(
    start, tmp_path, family, caplog
):
    path = write_decoder(tmp_path, family)
    stages = {"until": cut(0)}, {"until": cut(2), "replicas": 2}, {}
    pipeline = start(config_of(path, *stages, max_sequences=6))
    assert "alone" not in caplog.text
    check_mix(pipeline, path)
    text, victims = pipeline.metrics(), dict(zip((1, 7, 14, 19), pids(pipeline), strict=True))
    assert metric(text, "requests_total") == metric(text, "first_token_seconds_count") == 12
    assert metric(text, "tokens_total", kind="prompt") == sum(map(len, prompts(12)))
    generated = sum(4 + 7 * (n % 5) for n in range(12))
    assert metric(text, "tokens_total", kind="generated") == generated
    assert metric(text, "token_seconds_count") == generated - 12
    assert metric(text, "sequences") == 0

    check_mix(pipeline, path, 24, lambda n: n in victims and os.kill(victims[n], signal.SIGKILL))
    eventually(lambda: metric(pipeline.metrics(), "worker_restarts_total") == 4)
    assert "a request failed" not in caplog.text


def test_a_remote_stage_keeps_its_cache_and_gets_it_back_after_its_host_has_died(
    start, serve_worker, tmp_path
):
    path, worker = write_decoder(tmp_path, "plain", merged=True), serve_worker()
    pipeline = start(worker.hosting(config_of(path, {"until": cut(1)}, {}), 1))
    answer = pipeline.generate("over there", max_tokens=150)
    first = ids(islice(answer, 5))
    assert metric(pipeline.metrics(), "state_bytes", stage="stage1") > 0
    worker.process.kill()
    worker.process.wait()
    serve_worker("--listen", worker.address)
    assert first + ids(answer) == plain_loop(path, "over there", 150)
    pipeline.stop()


@pytest.mark.parametrize(("family", "hosts"), [("fused", [0, 1]), ("plain", [0, 0])])
def test_on_hosts_alone_tokens_go_round_through_kills_and_cut_links(
    start, serve_worker, tmp_path, family, hosts
):
    path, workers = write_decoder(tmp_path, family), [serve_worker() for _ in set(hosts)]
    with closing(Relay(workers[0].address, peer=workers[-1].process.pid)) as relay:
        config = workers[0].hosting(config_of(path, {"until": cut(1)}, {}), 0, relay.address)
        pipeline = start(workers[-1].hosting(config, 1, None if any(hosts) else relay.address))
        before = relay.sent_by_peer
        assert ids(pipeline.generate("round", max_tokens=150)) == plain_loop(path, "round", 150)
        assert (relay.sent_by_peer - before > 500) == any(hosts)
        check_mix(pipeline, path)
        victims = dict(zip((2, 13), pids(pipeline), strict=True))
        check_mix(
            pipeline, path, 18, lambda n: n in victims and os.kill(victims[n], signal.SIGKILL)
        )
        with ExitStack() as stack:
            check_mix(pipeline, path, 9, lambda n: n == 4 and stack.enter_context(relay.barring()))
        pipeline.stop()


def test_seeds_stop_strings_end_tokens_and_the_next_turn(start, tmp_path):
    path = write_decoder(tmp_path, ends=True)
    pipeline = start(config_of(path, {"until": cut(1)}, {}))

    def drawn(seed):
        settings = {"temperature": 2, "top_k": 20, "max_tokens": 30, "ignore_eos": True}
        return pipeline.generate("a seed", seed=seed, **settings)

    alone = ids(drawn(1))
    together = [ids(each) for each in [drawn(seed) for seed in (2, 1, None, None, 1)]]
    assert together[1] == together[4] == alone and len(set(map(tuple, together))) == 4

    messages = [{"role": "user", "content": "hello"}]
    tokens = list(pipeline.generate(messages))
    right = through_end(plain_loop(path, chat_ids(messages), 200))
    assert ids(tokens) == right and right[-1] == END
    assert [token.finish_reason for token in tokens] == [None] * (len(right) - 1) + ["stop"]
    assert "".join(token.text for token in tokens) == text_of(right)

    messages += {"role": "assistant", "content": text_of(right)}, {"role": "user", "content": "so"}
    before = metric(pipeline.metrics(), "tokens_total", kind="prompt")
    second = pipeline.generate(messages, max_tokens=9, ignore_eos=True)
    assert ids(second) == plain_loop(path, chat_ids(messages), 9)
    computed = metric(pipeline.metrics(), "tokens_total", kind="prompt") - before
    assert computed == len(chat_ids(messages[2:])) + 2  # with the end of the answer's turn

    whole = text_of(plain_loop(path, "stop", 40))
    tokens = list(pipeline.generate("stop", stop=whole[9:12], ignore_eos=True))
    assert "".join(token.text for token in tokens) == whole[: whole.index(whole[9:12])]
    assert tokens[-1].finish_reason == "stop"
    *_, last = full = list(pipeline.generate([40] * 250, ignore_eos=True))
    assert len(full) == 6 and last.finish_reason == "length"
    assert metric(pipeline.metrics(), "requests_total", status="ok") == 10


def test_readers_that_stop_hold_up_nobody_and_bad_input_is_named(start, tmp_path):
    path = write_decoder(tmp_path)
    pipeline = start(config_of(path, max_sequences=1, max_context=200))
    stopped = pipeline.generate("slow", max_tokens=190)
    first = next(stopped)
    assert ids(pipeline.generate("other", max_tokens=5)) == plain_loop(path, "other", 5)
    assert metric(pipeline.metrics(), "tokens_total", kind="generated") < 100
    assert ids([first, *stopped]) == plain_loop(path, "slow", 190)

    next(pipeline.generate("dropped"))
    pipeline.generate("never read").close()
    eventually(lambda: metric(pipeline.metrics(), "requests_in_flight") == 0)
    eventually(lambda: metric(pipeline.metrics(), "state_bytes") == 0)

    with paused(*pids(pipeline)):
        late = pipeline.generate("late", timeout=1.5)
        with pytest.raises(PipelineFull, match=r"generate\.max_sequences"):
            next(pipeline.generate("one too many", timeout=0.05))
        with pytest.raises(TimeoutError, match="not finished in time"):
            next(late)
        eventually(lambda: metric(pipeline.metrics(), "sequences") == 0)
        ended = metric(pipeline.metrics(), "requests_total")
        unheeded = [pipeline.generate("nobody waits", timeout=t) for t in (1.5, 0.1)]
        eventually(lambda: metric(pipeline.metrics(), "requests_total") == ended + 1)
        for tokens, error in zip(unheeded, (TimeoutError, PipelineFull), strict=True):
            with pytest.raises(error) as raised:
                next(tokens)
            assert raised.type is error
    for prompt, settings, problem in [
        ("x" * 200, {}, r"200 tokens.*generate\.max_context"),
        ("x" * 150, {"max_tokens": 51}, "ask for 50 at most"),
        ([1, 259], {}, "no token id 259"),
        ("", {}, "no tokens"),
    ]:
        with pytest.raises(InputError, match=problem):
            pipeline.generate(prompt, **settings)
    for call in lambda: pipeline.infer({"input_ids": [[1]]}), pipeline.run:
        with pytest.raises(InputError, match=r"call generate\(\)"):
            call()
    with pytest.raises(InputError, match="`state`"):
        pipeline.sequence()

    unread = pipeline.generate("draining", max_tokens=150)
    first = next(unread)
    pipeline.stop()
    assert ids([first, *unread]) == plain_loop(path, "draining", 150)
    with pytest.raises(PipelineStopped):
        pipeline.generate("after")


def test_an_answer_keeps_its_weights_for_the_drain_timeout(start, tmp_path):
    path = write_decoder(tmp_path)
    name, weight = head_weight(path)
    pipeline = start(config_of(path))
    old = pipeline.generate("weights", max_tokens=150)
    first = next(old)
    pipeline.load_params({name: -weight})
    assert ids([first, *old]) == (right := plain_loop(path, "weights", 150))
    assert ids(pipeline.generate(list(b"weights") + right[:3], max_tokens=5)) != right[3:8]

    with pytest.raises(ConfigError, match="not numbers"):
        pipeline.load_params({name: weight * np.nan})

    hasty = start(config_of(path) | {"shutdown": {"drain_timeout": 0}})
    next(old := hasty.generate("weights", max_tokens=150))
    hasty.load_params({name: -weight})
    with pytest.raises(SequenceExpired, match=r"old weights.*drain_timeout"):
        list(old)


def test_a_model_that_padding_would_make_wrong_runs_each_sequence_alone(start, tmp_path, caplog):
    def ignore_the_mask(graph):
        (node,) = (node for node in graph.node if node.output[0] == "seen")
        node.op_type, node.input[:] = "Identity", node.input[:1]

    rewrite(path := write_decoder(tmp_path, "plain"), ignore_the_mask)
    check_mix(start(config_of(path)), path, 6)
    assert "each sequence runs alone" in caplog.text


def test_a_model_whose_cache_changes_its_answer_is_refused(start, tmp_path):
    def see_the_future(graph):
        (node,) = (node for node in graph.node if node.output[0] == "seen")
        node.op_type = "Or"

    rewrite(path := write_decoder(tmp_path, "plain"), see_the_future)
    with pytest.raises(ConfigError, match="not the same with its cache as without"):
        start(config_of(path))


def test_a_sequence_that_the_model_fails_on_fails_alone(start, tmp_path):
    def forget_late_positions(graph):
        (node,) = (node for node in graph.node if node.output[0] == "positions")
        node.input[0] = "known"
        graph.initializer.append(numpy_helper.from_array(np.arange(200) // 2, "halves"))
        graph.node.insert(0, onnx.helper.make_node("Gather", ["halves", "twice"], ["known"]))
        graph.node.insert(0, onnx.helper.make_node("Add", ["position_ids"] * 2, ["twice"]))

    rewrite(path := write_decoder(tmp_path, "plain"), forget_late_positions)
    pipeline = start(config_of(path))
    doomed, other = (pipeline.generate(p, max_tokens=40) for p in ("x" * 90, "fine"))
    assert ids(islice(doomed, 11)) == plain_loop(path, "x" * 90, 11)
    with pytest.raises(StageError, match="Gather"):
        next(doomed)
    assert ids(other) == plain_loop(path, "fine", 40)
