import contextlib
import io
import os
import random

from meshwright.distributed.launcher import output


@contextlib.contextmanager
def merged(count):
    sink, merger = io.BytesIO(), output.Merger()
    with contextlib.ExitStack() as stack:
        writers = []
        for rank in range(count):
            ends = zip(os.pipe(), ("rb", "wb"), strict=True)
            reader, writer = (stack.enter_context(open(fd, mode, 0)) for fd, mode in ends)
            merger.add(reader, f"[{rank}] ", sink, None)
            writers.append(writer)
        yield merger, writers, sink
        merger.close()


def test_lines_stay_whole_however_they_are_cut(monkeypatch):
    monkeypatch.setattr(output, "_PROMPT_SECONDS", 1000)
    chance = random.Random(0)
    texts = [[bytes([200 + r]) * chance.randrange(30) for _ in range(50)] for r in range(3)]
    left = [b"".join(line + b"\n" for line in lines) for lines in texts]
    with merged(3) as (merger, writers, sink):
        while any(left):
            rank, cut = chance.randrange(3), chance.randrange(1, 40)
            writers[rank].write(left[rank][:cut])
            left[rank] = left[rank][cut:]
            merger.pump(0)
    shown = sink.getvalue().splitlines()
    for rank, lines in enumerate(texts):
        assert [line[4:] for line in shown if line.startswith(b"[%d] " % rank)] == lines


def test_a_prompt_is_shown_before_its_line_ends(monkeypatch):
    monkeypatch.setattr(output, "_PROMPT_SECONDS", -1)
    with merged(2) as (merger, writers, sink):
        for rank, text in (0, b"name? "), (0, b"Ada\n"), (0, b"age? "), (1, b"hi\n"), (0, b"3"):
            writers[rank].write(text)
            merger.pump(1)
    assert sink.getvalue() == b"[0] name? Ada\n[0] age? \n[1] hi\n[0] 3\n"
