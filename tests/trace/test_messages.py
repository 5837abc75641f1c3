import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkrail.trace.messages import read_arguments, read_reply, read_usage, text_of, tool_calls

COUNTS = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
CACHED = COUNTS | {"cache_read_tokens": 60, "cache_write_tokens": 30}
DETAILS = {"cached_tokens": 60, "cache_write_tokens": 30}
APART = {"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
COMPACTION = {"type": "compaction", "input_tokens": 90, "output_tokens": 15}


@pytest.mark.parametrize(
    ("usage", "read"),
    [
        ({"prompt_tokens": 100, "completion_tokens": 20, "prompt_tokens_details": DETAILS}, CACHED),
        (COUNTS | {"input_tokens_details": DETAILS}, CACHED),
        ({"input_tokens": 10, "output_tokens": 20} | APART, CACHED),
        ({"prompt_tokens": 100, "completion_tokens": 20} | APART, CACHED),
        (CACHED, CACHED),
        ({"input_tokens": 10, "output_tokens": 5, "iterations": [COMPACTION]}, COUNTS),
        (COUNTS | {"total_tokens": 500}, COUNTS | {"total_tokens": 500}),
        ({"total_tokens": 7.0}, {"total_tokens": 7}),
        ({"input_tokens": -1, "output_tokens": True, "total_tokens": float("nan")}, None),
        (None, None),
    ],
)
def test_usage_reads_alike_from_every_provider(usage, read):
    assert read_usage(usage) == read


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ('{"n": 12345678901234567890123}', {"n": 12345678901234567890123}),
        (" ", {}),
        (None, {}),
        ('{"n": ', '{"n": '),
        ('{"n": NaN}', '{"n": NaN}'),
        ("[1]", "[1]"),
    ],
)
def test_arguments_that_are_no_json_object_stay_as_written(written, read):
    assert read_arguments(written) == read


def test_reasoning_tool_results_and_the_providers_own_calls_are_left_out():
    content = [
        {"type": "thinking", "thinking": "hm"},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}},
        {"type": "tool_result", "content": [{"type": "text", "text": "found"}]},
        {"type": "text", "text": "Yes. "},
        {"type": "refusal", "refusal": "No."},
    ]
    assert (text_of({"content": content}), tool_calls(content)) == ("Yes. No.", [])


KEYS = st.sampled_from(
    [
        *("choices", "message", "output", "content", "type", "text", "tool_calls", "function"),
        *("custom", "function_call", "arguments", "input", "name", "id", "usage", "iterations"),
    ]
)
LEAVES = st.none() | st.integers() | st.sampled_from(["", "tool_use", "function_call", "text", "{"])


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)))
def test_any_json_value_can_be_read(value):
    reply = read_reply(value)
    assert isinstance(reply["text"], str)
    assert all(isinstance(call["name"], str) for call in reply["tool_calls"])
