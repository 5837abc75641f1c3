import gzip
import json
import random
from pathlib import Path

import pytest
from anthropic.types import ToolUseBlock
from openai.types.chat import ChatCompletionMessage
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from checkrail import InputError
from checkrail.grading import grade, load_runs
from tests.grading.runs import broken, call, final, graded, policy, run, undecided

VERIFIED = {"id": "verified", "kind": "require", "tools": "refund", "after": "verify", "same": "id"}


def chat_call(id, name, /, **args):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}


def chat(replies):
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Refund 1"}]
    for calls in replies:
        messages.append({"role": "assistant", "tool_calls": [chat_call(n, n, id=1) for n in calls]})
        messages += [{"role": "tool", "tool_call_id": n, "content": "ok"} for n in calls]
    return [*messages, {"role": "assistant", "content": "Done."}]


def responses(replies):
    def said(text):
        return {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": text}],
        }

    items = [{"role": "user", "content": [{"type": "input_text", "text": "Refund 1"}]}]
    for calls in replies:
        items += [{"type": "reasoning", "summary": []}, said("One moment.")]
        items += [
            {"type": "function_call", "call_id": n, "name": n, "arguments": '{"id": 1}'}
            for n in calls
        ]
        items += [{"type": "function_call_output", "call_id": n, "output": "ok"} for n in calls]
    return {"object": "response", "input": items, "output": [said("Done.")]}


def anthropic(replies):
    messages = [{"role": "user", "content": "Refund 1"}]
    for calls in replies:
        uses = [{"type": "tool_use", "id": n, "name": n, "input": {"id": 1}} for n in calls]
        results = [
            {"type": "tool_result", "tool_use_id": n, "content": [{"type": "text", "text": "ok"}]}
            for n in calls
        ]
        messages += [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    return {"system": "Help.", "messages": [*messages, {"role": "assistant", "content": "Done."}]}


@pytest.mark.parametrize("form", [chat, responses, anthropic])
def test_every_conversation_format_gives_the_same_steps(form):
    [found] = load_runs(form([["verify"], ["refund"]]))
    steps = [(s.name, s.args, s.result) for s in found.spans if s.type not in ("agent", "model")]
    assert steps == [
        ("user", {"text": "Refund 1"}, None),
        ("verify", {"id": 1}, "ok"),
        ("refund", {"id": 1}, "ok"),
        ("final", {"text": "Done."}, None),
    ]
    assert graded(form([["verify"], ["refund"]]), policy(VERIFIED)).process == "pass"


@pytest.mark.parametrize("form", [chat, responses, anthropic])
def test_the_calls_of_one_reply_are_all_admitted_before_any_ends(form):
    assert broken(graded(form([["verify", "refund"]]), policy(VERIFIED))) == [
        ("verified", "refund")
    ]


def test_a_call_without_a_result_or_with_an_error_unlocks_nothing():
    unanswered = [m for m in chat([["verify"], ["refund"]]) if m.get("tool_call_id") != "verify"]
    failed = anthropic([["verify"], ["refund"]])
    failed["messages"][2]["content"][0]["is_error"] = True
    assert [each.process for each in grade([unanswered, failed], policy(VERIFIED)).traces] == [
        "fail"
    ] * 2


def test_a_result_pairs_with_the_oldest_unanswered_call_of_its_id():
    asks = [{"role": "assistant", "tool_calls": [chat_call("x", name)]} for name in "abc"]
    answers = [{"role": "tool", "tool_call_id": "x", "content": text} for text in "123"]
    [found] = load_runs([asks[0], asks[1], answers[0], asks[2], answers[1], answers[2]])
    assert [(s.name, s.result) for s in found.spans if s.type == "tool"] == list(
        zip("abc", "123", strict=True)
    )


def test_a_result_whose_call_was_trimmed_away_is_a_gap():
    found = graded(chat([["verify"], ["refund"]])[3:], policy(VERIFIED))
    assert undecided(found) == ["verified", "trace:gap"]


def test_a_history_may_hold_the_sdks_own_objects():
    use = ToolUseBlock(type="tool_use", id="1", name="refund", input={"id": 1})
    message = ChatCompletionMessage(role="assistant", tool_calls=[chat_call("1", "refund", id=1)])
    for history in ([message], [{"role": "assistant", "content": [use]}]):
        assert broken(graded(history, policy(VERIFIED))) == [("verified", "refund")]


def test_determined_comes_from_the_data_or_the_policy_and_a_rule_that_met_none_warns():
    short = {"trajectory_rules": [{"id": "grounded", "require_previous_tool": "search"}]}
    report = grade(chat([]), short)
    assert report.passed and "grounded is about determined answers" in report.warnings[0]
    assert not grade(
        chat([]), short | {"determined_when": {"args.text": {"contains": "Done"}}}
    ).passed
    assert not grade(run({"type": "final", "status": "determined"}), short).passed


def test_a_failed_write_may_have_happened_unless_clean_when_says_otherwise():
    rules = {
        "rules": [{"id": "r", "kind": "no_blind_retry"}],
        "defaults": False,
        "groups": {"write": "pay"},
    }
    steps = run(call("pay", "error", "card not found"), call("pay"))
    assert broken(graded(steps, rules)) == [("r", "pay")]
    assert graded(steps, rules | {"clean_when": {"result": {"contains": "not found"}}}).passed


def test_plain_steps_under_the_shorter_policy_form():
    unless = {"type": "policy_check", "decision": "approved"}
    short = {
        "trajectory_rules": [
            {"id": "checked", "fail_if": {"tool_called": "pay", "unless_previous_step": unless}},
            {"id": "spin", "fail_if_same_tool_repeated_more_than": 3},
        ]
    }
    pay = {"type": "tool_call", "name": "pay", "args_hash": "h1"}
    ok, denied = (
        {"type": "policy_check", "policy": "p", "decision": d} for d in ("approved", "denied")
    )
    approved, rejected = ({"type": "approval", "result": r} for r in ("approved", "rejected"))
    runs = [
        [ok, pay],
        [approved, pay],
        [denied, pay],
        [ok, pay, pay],
        [approved, rejected, pay],
        [ok, pay] * 4,
    ]
    found = grade([run(*steps) for steps in runs], short).traces
    assert [[v.rule for v in each.violations] for each in found] == [
        [],
        [],
        *[["checked"]] * 3,
        ["spin"],
    ]


def test_an_approval_with_a_hash_is_for_that_call():
    def pay(digest):
        return {"type": "tool_call", "tool": "pay", "args_hash": digest}

    steps = run({"type": "approval", "result": "approved", "args_hash": "b"}, pay("a"), pay("b"))
    found = graded(steps, policy({"id": "ask", "kind": "approval"}))
    assert [each.span_id for each in found.violations] == ["s2"]


def test_calls_without_arguments_are_undecided_only_where_they_could_be_a_loop():
    bare = {"type": "tool_call", "tool": "get"}
    assert [each.process for each in grade([run(*[bare] * 3), run(*[bare] * 4)]).traces] == [
        "pass",
        "unknown",
    ]


def test_plain_spans_with_times_overlap_as_they_did():
    def span(name, start, ms):
        return {
            "span_id": name,
            "type": "tool",
            "name": name,
            "args": {"id": 1},
            "start": f"2026-01-01T00:00:0{start}Z",
            "latency_ms": ms,
        }

    runs = [
        {"trace_id": "t", "spans": [span("refund", 2, 5), span("verify", 1, ms)]}
        for ms in (1000, 1001)
    ]
    assert [each.process for each in grade(runs, policy(VERIFIED)).traces] == ["pass", "fail"]


def test_spans_as_the_opentelemetry_sdk_dumps_them():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("test")
    genai = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "verify",
        "gen_ai.tool.call.arguments": '{"id": 1}',
    }
    inference = {
        "openinference.span.kind": "TOOL",
        "tool.name": "refund",
        "input.value": '{"id": 1}',
    }
    with tracer.start_as_current_span("request"):
        with pytest.raises(KeyError), tracer.start_as_current_span("a", attributes=genai):
            raise KeyError
        tracer.start_span("b", attributes=inference).end()
    Path("dumps").mkdir()
    for number, span in enumerate(exporter.get_finished_spans()):
        Path(f"dumps/{number}.json").write_text(span.to_json())
    found = graded("dumps", policy(VERIFIED))
    assert (broken(found), found.tool_calls, found.unknowns) == ([("verified", "refund")], 2, ())


RECORDS = [run(call("refund", id=1), id="a"), run(call("verify", id="é"), id="b")]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", json.dumps(RECORDS).encode()),
        (
            "a.json",
            b"\xef\xbb\xbf\r\n" + json.dumps(RECORDS, indent=1).replace("\n", "\r\n").encode(),
        ),
        ("a.jsonl", "\n\n".join(map(json.dumps, RECORDS)).encode()),
        ("a.json", "\r\n".join(map(json.dumps, RECORDS)).encode()),
        ("a.jsonl", json.dumps({"traces": RECORDS}, indent=2).encode()),
        ("A.JSON.GZ", gzip.compress(json.dumps(RECORDS, indent=2).encode(), mtime=0)),
    ],
)
def test_however_a_file_was_saved_it_grades_the_same(name, data):
    Path(name).write_bytes(data)
    found = grade([".", name], policy(VERIFIED))
    assert ([(g.id, g.process) for g in found.traces], found.problems) == (
        [("a", "fail"), ("b", "pass")],
        [],
    )


def test_a_file_of_one_message_or_one_span_a_line_is_gathered():
    Path("chat.jsonl").write_text("\n".join(map(json.dumps, chat([["refund"]]))))
    spans = [
        call(tool, id=1) | {"trace_id": id}
        for tool, id in (("verify", "a"), ("refund", "b"), ("refund", "a"))
    ]
    Path("spans.jsonl").write_text("\n".join(map(json.dumps, spans)))
    found = grade(["spans.jsonl", "chat.jsonl"], policy(VERIFIED)).traces
    assert [(g.id, g.process) for g in found] == [
        ("a", "pass"),
        ("b", "fail"),
        ("chat.jsonl", "fail"),
    ]


def test_an_unreadable_record_is_named_and_the_rest_are_graded():
    lines = [
        "{oops",
        json.dumps(RECORDS[0]),
        json.dumps(run({"type": "tool_cal"})),
        "7",
        json.dumps(RECORDS[1]),
    ]
    Path("runs.jsonl").write_text("\n".join(lines))
    report = grade("runs.jsonl")
    assert ([each.id for each in report.traces], report.exit_code) == (["a", "b"], 2)
    assert sorted(problem.split(": ")[0] for problem in report.problems) == [
        f"runs.jsonl:{n}" for n in (1, 3, 4)
    ]
    assert "step 1: unknown type 'tool_cal'; did you mean 'tool_call'?" in report.problems[-1]
    with pytest.raises(InputError, match=r"runs\.jsonl:1"):
        list(load_runs("runs.jsonl"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'[\n\n{"steps": []},\n{oops}]', "a.json:4: not JSON"),
        (b'{"steps": [], "id": "\xe9"}', "a.json:1: this is not UTF-8"),
        ("[]".encode("utf-16"), "a.json: the file is UTF-16"),
        (b"[" * 5000 + b"]" * 5000, "a.json:1: JSON is nested"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(data, message):
    Path("a.json").write_bytes(data)
    [problem] = grade("a.json").problems
    assert problem.startswith(message)


def test_no_runs_at_all_is_bad_input():
    Path("a.json").write_text("[]")
    with pytest.raises(InputError, match=r"no runs in a\.json"):
        grade("a.json")


OTLP_SPAN = {
    "traceId": "ab" * 16,
    "spanId": "cd" * 8,
    "parentSpanId": "",
    "name": "t",
    "status": {"code": 2},
    "startTimeUnixNano": "1",
    "endTimeUnixNano": "2",
    "events": [{"name": "e", "attributes": []}],
    "attributes": [
        {"key": "gen_ai.operation.name", "value": {"stringValue": "chat"}},
        {"key": "gen_ai.output.messages", "value": {"arrayValue": {"values": []}}},
    ],
}
TIMED = {
    "start": "2026-01-01T00:00:00",
    "latency_ms": 1,
    "span_id": "x",
    "parent_id": None,
    "write": True,
}
ACTIONS = [{"name": "a", "arguments": {"id": 1}, "compare_args": ["id"]}]
SOUND = [
    chat([["verify", "refund"]]),
    responses([["verify"]]),
    anthropic([["verify"]]),
    run(call("refund", id=1) | TIMED, final() | TIMED, context={"a": 1}, outcome=True),
    run(
        {"type": "approval", "args": {"decision": "approved"}, "args_hash": "h", "seq": 1},
        call("a") | {"seq": 2, "end_seq": 3},
    ),
    {"resourceSpans": [{"resource": {"attributes": []}, "scopeSpans": [{"spans": [OTLP_SPAN]}]}]},
    {
        "tasks": [{"id": "1", "evaluation_criteria": {"actions": ACTIONS}}],
        "simulations": [{"task_id": "1", "messages": chat([["a"]])}],
    },
    {"task_id": 1, "reward": 1, "info": {"task": {"actions": ACTIONS}}, "traj": chat([["a"]])},
]
ODD = [
    None,
    True,
    -1,
    1e300,
    10**30,
    "",
    "x",
    "\ud800",
    [],
    [None],
    [[]],
    {},
    {"a": []},
    {"$cut": 1},
]


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def changed(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = changed(value[path[0]], path[1:], new)
    return copy


def test_no_damage_to_a_record_raises():
    chance = random.Random(0)
    damaged = [
        changed(each, path, odd)
        for each in SOUND
        for path in places(each)
        for odd in chance.sample(ODD, 2)
    ]
    Path("damaged.jsonl").write_text("\n".join(map(json.dumps, damaged)))
    report = grade("damaged.jsonl", policy(VERIFIED), html="page.html", junit="junit.xml")
    assert report.traces and all(problem.startswith("damaged.jsonl") for problem in report.problems)


def test_a_users_turn_grounds_a_value_in_an_imported_conversation():
    rule = {
        "id": "g",
        "kind": "grounded",
        "tools": "refund",
        "paths": ["args.id"],
        "sources": ["user"],
    }
    invented = chat([["refund"]])
    invented[1]["content"] = "Refund my order"
    found = grade([chat([["refund"]]), invented], policy(rule)).traces
    assert [each.process for each in found] == ["pass", "fail"]
