"""A scripted model behind the real OpenAI SDK, so that the demo needs no key and no network."""

import json

import httpx2
from openai import OpenAI

ORDER = {"order_id": "W1"}
REFUND = ("issue_refund", ORDER | {"amount": 80})

# A reply is a call or a text. The last one depends on what became of the refund.
SCRIPT = [
    ("get_order", ORDER),
    *[("track_return", ORDER)] * 4,
    REFUND,
    "Your refund of 80.00 is waiting for a supervisor's approval.",
    REFUND,
]


def scripted_client() -> OpenAI:
    http_client = httpx2.Client(transport=httpx2.MockTransport(complete), trust_env=False)
    return OpenAI(api_key="unused", base_url="http://scripted.invalid", http_client=http_client)


def complete(request: httpx2.Request) -> httpx2.Response:
    messages = json.loads(request.content)["messages"]
    step = sum(message["role"] == "assistant" for message in messages)
    if step < len(SCRIPT):
        line = SCRIPT[step]
    elif messages[-1]["content"].startswith("Refunded"):
        line = "I have refunded 80.00 for order W1. The receipt is going to dana@example.com."
    else:
        line = "I am sorry, the refund was not approved."
    if isinstance(line, str):
        message, reason = {"role": "assistant", "content": line}, "stop"
    else:
        function = {"name": line[0], "arguments": json.dumps(line[1])}
        call = {"id": f"call_{step}", "type": "function", "function": function}
        message, reason = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
    usage = {
        "prompt_tokens": len(request.content) // 4,
        "completion_tokens": len(json.dumps(message)) // 4,
    }
    reply = {
        "id": f"chatcmpl-{step}",
        "object": "chat.completion",
        "created": 0,
        "model": "scripted",
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }
    return httpx2.Response(200, json=reply)
