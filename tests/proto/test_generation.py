"""Questions and tokens as messages."""

import pytest

from stageline.common.errors import InputError
from stageline.common.generation import Question, Token
from stageline.proto import pipeline_pb2 as pb
from stageline.proto.generation import (
    MAX_IDS,
    read_question,
    read_tokens,
    write_question,
    write_tokens,
)
from stageline.proto.messages import MAX_OUTLINE, parse


def sent(request):
    return read_question(parse(pb.GenerateRequest.FromString, request.SerializeToString()))


@pytest.mark.parametrize(
    "question",
    [
        Question.of(""),
        Question.of([0, 2**63 - 1], 1, 0.7, 0, 5, 0, "\0", True),
        Question.of([{"role": "", "content": "día"}], seed=-(2**63), stop=["a", "b"]),
        Question.of("x" * 2 * MAX_OUTLINE),
        Question.of([1] * 2 * MAX_OUTLINE),
        Question.of([{"role": "user", "content": "x" * 2 * MAX_OUTLINE}]),
    ],
)
def test_a_question_arrives_as_it_was_asked(question):
    assert sent(write_question(question)) == question


def test_fields_that_are_left_out_have_pythons_defaults():
    assert sent(pb.GenerateRequest(text="a")) == Question.of("a")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({}, "exactly one"),
        ({"text": "", "ids": [1]}, "exactly one"),
        ({"ids": [-1]}, "a token id"),
        ({"ids": [1] * (MAX_IDS + 1)}, "past any context"),
        ({"messages": [{}] * MAX_OUTLINE}, "cannot be read"),
        ({"text": "a", "max_tokens": 0}, "max_tokens"),
        ({"text": "a", "temperature": float("nan")}, "temperature"),
        ({"text": "a", "top_p": 2}, "top_p"),
        ({"text": "a", "stop": [""]}, "`stop`"),
    ],
)
def test_a_request_from_anyone_is_checked(fields, problem):
    with pytest.raises(InputError, match=problem):
        sent(pb.GenerateRequest(**fields))


def test_tokens_arrive_as_they_were_made():
    tokens = [Token(0, ""), Token(7, "é", "length")]
    assert read_tokens(write_tokens(tokens)) == tokens
