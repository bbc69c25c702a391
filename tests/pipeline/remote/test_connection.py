"""Frames over real sockets, with and without TLS."""

import random
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from stageline.common.arrays import DTYPES, STRING, pack_strings
from stageline.pipeline.remote import connection
from stageline.pipeline.remote.connection import Connection
from stageline.pipeline.remote.frames import Frame
from stageline.pipeline.remote.link import Broken
from tests.support.links import LinkPort, certify
from tests.support.observe import eventually

LARGE = np.arange(8 << 20, dtype=np.int32)  # more than the sockets' buffers hold


@pytest.fixture(params=["plain", "tls", "unix"])
def port(request, tmp_path):
    listen = f"unix:{tmp_path}/s" if request.param == "unix" else "127.0.0.1:0"
    with LinkPort(listen, request.param == "tls" and certify(tmp_path, "127.0.0.1")) as port:
        yield port


@pytest.fixture
def raw():
    """Gives a connection, and the bare socket at its other end."""
    ours, theirs = socket.socketpair()
    theirs.settimeout(30)
    made = []
    with theirs:
        yield lambda: made.append(Connection(ours, None, "a to b")) or (made[0], theirs)
        made[0].close()


def random_tensor(rng):
    dtype = rng.choice(list(DTYPES.values()))
    shape = [rng.choice([0, 1, 1, 2, 3, 7]) for _ in range(rng.randrange(4))]
    if dtype == STRING:
        texts = [rng.choice(["", "día", "\0", "x" * 300]) for _ in range(int(np.prod(shape)))]
        return np.array(texts, STRING).reshape(shape)
    if rng.random() < 0.1:  # around each size at which the way of writing or reading changes
        shape = [rng.choice([64, 192, 256, 768]) * 1024 // dtype.itemsize + rng.randint(-99, 9)]
    data = np.random.default_rng(rng.getrandbits(32)).bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def random_frame(rng):
    header = rng.randbytes(rng.choice([0, 1, 50, 50, 50, 70_000]))
    if rng.random() < 0.02:  # more than one system call takes
        return Frame(header, [np.full(20, n) for n in range(1500)])
    return Frame(header, [random_tensor(rng) for _ in range(rng.randrange(4))])


def stored(tensor):
    return pack_strings(tensor) if tensor.dtype == STRING else tensor.tobytes()


def expect(end, frames, rng):
    for frame in frames:
        header, tensors = end.receive()
        data = list(map(stored, frame.tensors))
        assert header == frame.header
        assert tensors == [(t.dtype, t.shape, len(stored(t))) for t in frame.tensors]
        match rng.randrange(6):
            case 0 | 1:
                arrays = end.read()
                assert [(a.dtype, a.shape) for a in arrays] == [each[:2] for each in tensors]
                assert list(map(stored, arrays)) == data
            case 2 | 3:
                buffers = [
                    np.empty(n, np.uint8) if dtype == STRING else np.empty(shape, dtype)
                    for dtype, shape, n in tensors
                ]
                end.read_into(buffers)
                assert [each.tobytes() for each in buffers] == data
            case 4:
                end.skip()
    end.skip()  # what is left unread is otherwise skipped by the next `receive`


@pytest.mark.parametrize("seed", range(3))
def test_random_frames_arrive_whole_and_in_order_both_ways_at_once(port, seed):
    rng, ends = random.Random(seed), port.pair()
    calls = [[random_frame(rng) for _ in range(rng.randint(1, 3))] for _ in range(100)]
    frames = [frame for call in calls for frame in call]
    with ThreadPoolExecutor() as threads:
        readers = [threads.submit(expect, end, frames, random.Random(seed)) for end in ends]
        for call in calls:
            for end in ends:
                end.send(*call)
        for reader in readers:
            reader.result(60)


@pytest.mark.parametrize("seed", range(3))
def test_frames_may_come_in_any_pieces(raw, seed):
    rng, (end, sock) = random.Random(seed), raw()
    frames = [random_frame(rng) for _ in range(30)]
    data = memoryview(b"".join(part for frame in frames for part in frame.parts))
    with ThreadPoolExecutor() as threads:
        reader = threads.submit(expect, end, frames, random.Random(seed))
        while data:
            data = data[sock.send(data[: rng.choice([1, 7, 19, 500, 30_000])]) :]
        reader.result(60)


@pytest.mark.parametrize("count", [1, 3000, 40_000, 150_000])
def test_threads_send_without_waiting_for_a_reader(port, count):
    """So the socket fills up in the middle of a frame, for each way of writing one."""
    near, far = port.pair()
    rounds = min(2000, len(LARGE) // count // 4)

    def send(thread):
        for n in range(rounds):
            near.send(Frame(bytes([thread]), [LARGE[n : n + count]]))

    with ThreadPoolExecutor() as threads:
        list(threads.map(send, range(3), timeout=30))
    seen = [0, 0, 0]
    for _ in range(3 * rounds):
        (thread,) = far.receive().header
        assert np.array_equal(far.read()[0], LARGE[seen[thread] :][:count])
        seen[thread] += 1


def test_closing_wakes_the_receiver_and_tells_the_other_end_why(port):
    near, far = port.pair()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(near.receive)
        near.send(Frame(b"last"))
        assert far.receive().header == b"last"
        near.close("the stage has ended")
        near.close("again")
        with pytest.raises(Broken, match=r"^a to b: the stage has ended$"):
            waiting.result(10)
    near.send(Frame(b"lost"))
    for _ in range(2):
        with pytest.raises(Broken, match=f"from .* to {port.address}: .* closed it: the stage has"):
            far.receive()


def test_a_failed_write_does_not_hide_what_had_come(port):
    near, far = port.pair()
    far.send(Frame(b"answer"))
    far.close("no more")
    for _ in range(100):
        near.send(Frame(b"unheard"))
    assert near.receive().header == b"answer"
    with pytest.raises(Broken, match="no more"):
        near.receive()


def test_closing_frees_the_tensors_the_thread_and_the_descriptor(port):
    def held():
        names = [thread.name for thread in threading.enumerate()]
        return names.count("stageline-link"), len(list(Path("/proc/self/fd").iterdir()))

    eventually(lambda: not held()[0])
    before, (near, far), tensor = held(), port.pair(), LARGE.copy()
    near.send(Frame(b"", [tensor]))
    near.send(Frame(b"", [tensor]))
    tensor = weakref.ref(tensor)
    far.receive()
    near.close()
    with pytest.raises(Broken, match=r"hung up|reset"):
        far.read()
    eventually(lambda: tensor() is None and held() <= before)


@pytest.mark.parametrize("frame", [Frame(b"", [LARGE[:9:2]]), Frame(b"", [LARGE[::2]])])
def test_a_frame_that_cannot_be_sent_breaks_the_connection(port, frame):
    near, far = port.pair()
    near.send(frame)
    with pytest.raises(Broken, match="a frame cannot be sent"):
        near.receive()
    with pytest.raises(Broken):
        far.receive(), far.read()


def test_a_buffer_of_another_size_breaks_the_connection(port):
    near, far = port.pair()
    near.send(Frame(b"", [LARGE[:2]]))
    far.receive()
    with pytest.raises(Broken, match="8 bytes came for 9"):
        far.read_into([np.empty(9, np.uint8)])


def test_the_sender_of_a_damaged_frame_is_told(raw):
    end, sock = raw()
    sock.sendall(b"".join(Frame(b"header").parts).replace(b"header", b"leader"))
    with pytest.raises(Broken, match=r"^a to b: a frame is damaged$"):
        end.receive()
    with pytest.raises(Broken, match="closed it: a frame is damaged"):
        Connection(sock.dup(), None, "b to a").receive()


def test_strings_that_do_not_fill_their_shape_break_the_connection(raw):
    end, sock = raw()
    data = b"".join(Frame(b"", [np.array(["ab"], STRING)]).parts)
    sock.sendall(data.replace(b"\2\0\0\0ab", b"\1\0\0\0ab"))
    end.receive()
    with pytest.raises(Broken, match="do not hold exactly 1 strings"):
        end.read()


@pytest.mark.parametrize("sent", [0, 10, 30, 100_000])
def test_silence_breaks_the_connection_also_within_a_frame(raw, monkeypatch, sent):
    monkeypatch.setattr(connection, "SILENCE", 0.1)
    end, sock = raw()
    sock.sendall(b"".join(Frame(b"", [LARGE[:100_000]]).parts)[:sent])
    start = time.monotonic()
    with pytest.raises(Broken, match=r"a to b: nothing has come for 0\.1 s"):
        end.receive(), end.read()
    assert time.monotonic() - start > 0.09


def test_heartbeats_keep_an_idle_connection(port, monkeypatch):
    monkeypatch.setattr(connection, "SILENCE", 1.5)
    near, far = port.pair()
    threading.Timer(2, far.send, [Frame(b"late")]).start()
    assert near.receive().header == b"late"
    near.send(Frame(b"answer"))
    assert far.receive().header == b"answer"
