"""`stageline chat`."""

import io
import os
import pty
import select
import signal
import subprocess
from contextlib import closing

import pytest

from stageline.cli.chat import Conversation
from stageline.common.errors import InputError
from tests.support.decoders import PRINTABLE, chat_ids, plain_loop, text_of, through_end
from tests.support.decoders import write_decoder as write
from tests.support.observe import eventually, metric, paused, pids, state
from tests.support.serving import COMMAND, Server, write_config

CONTEXT = 128


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("decoder"), layers=1, context=CONTEXT, ends=True)


@pytest.fixture(scope="module")
def server(path):
    with closing(Server(path.parent, {"model": str(path), "generate": {}})) as started:
        yield started.ready()


def answer_to(path, *said):
    roles = "user", "assistant"
    prompt = chat_ids({"role": roles[i % 2], "content": text} for i, text in enumerate(said))
    return text_of(through_end(plain_loop(path, prompt, CONTEXT - len(prompt))))


def test_a_prompt_or_piped_input_gets_just_the_answer(stageline, server, path, monkeypatch):
    target = f"grpc://{server.address}"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("día\n".encode())))
    for flags in ["--prompt", "día"], []:
        done = stageline("chat", target, *flags)
        assert (done.returncode, done.stdout) == (0, answer_to(path, "día") + "\n")
    for flags, problem in ([], "empty"), (["--prompt", "a" * CONTEXT], "context"):
        done = stageline("chat", target, *flags)
        assert (done.returncode, done.stdout) == (2, "") and problem in done.stderr


def test_it_keeps_the_conversation_and_drops_the_oldest_turns(server, path, capfd):
    conversation, said = Conversation(server.client()), []
    for question in "Hi", "And?":
        conversation.answer(question)
        said += [question, answer_to(path, *said, question)]
        assert capfd.readouterr() == (said[-1] + "\n", "")
    with pytest.raises(InputError, match="context"):
        conversation.answer("a" * CONTEXT)
    question = "a" * (CONTEXT - 30)
    conversation.answer(question)
    out, err = capfd.readouterr()
    assert out == answer_to(path, question) + "\n" and "oldest 2 turns:" in err


def test_an_answer_that_had_little_room_is_given_again(server, path, capfd):
    conversation, first = Conversation(server.client()), answer_to(path, "Hi")
    conversation.answer("Hi")
    question = "a" * (CONTEXT - 41 - len("Hi" + first))  # with the template, one token is left
    conversation.answer(question)
    out, err = capfd.readouterr()
    cut, whole = answer_to(path, "Hi", first, question), answer_to(path, question)
    assert len(cut) == 1 and out.splitlines() == [first, cut, whole] and "oldest turn:" in err


def test_without_a_template_it_continues_text_and_never_prints_controls(stageline, tmp_path):
    path = write(tmp_path, layers=1, context=64, alphabet=range(64))
    (tmp_path / "chat_template.jinja").unlink()
    config = write_config(tmp_path, {"model": str(path), "generate": {}})
    done, right = stageline("chat", config, "--prompt", "Once"), plain_loop(path, "Once", 60)
    shown = [id for id in right if id in PRINTABLE or id in b"\t\n"]
    assert done.stdout == text_of(shown) + "\n" and 0 < len(shown) < len(right)
    assert "64 tokens is full" in done.stderr


def test_ctrl_c_stops_an_answer_and_a_second_one_leaves(server, path):
    ours, theirs = pty.openpty()
    # A shell has what it runs in the background ignore the signal, and children inherit that.
    command = ["env", "--default-signal=INT", *COMMAND, "chat", f"grpc://{server.address}"]
    chat = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)

    def until_prompt():
        shown = b""
        while not shown.endswith(b"\n> "):
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096).replace(b"\x1b[?2004h", b"")
        return shown.decode()

    try:
        until_prompt()
        with paused(pids(server.client())[0]):
            os.write(ours, b"Unanswered\n")
            eventually(lambda: metric(server.metrics(), "sequences"))
            chat.send_signal(signal.SIGINT)
            until_prompt()
        os.write(ours, b"Hi\n")
        assert answer_to(path, "Hi") in until_prompt()
        # Python misses a signal that comes between its prompt and its wait for a key.
        eventually(lambda: state(chat.pid) == "S")
        chat.send_signal(signal.SIGINT)
        assert chat.wait(60) == 0
    finally:
        chat.kill()
        chat.wait()
        os.close(ours)
        os.close(theirs)
