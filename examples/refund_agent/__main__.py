"""A support agent is refused twice, approved, and finishes. Its trace is then shown and graded."""

import argparse
import json
import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path

from agent import Agent
from openai import OpenAI, OpenAIError
from scripted import scripted_client

from checkrail import Denied, Guard, InputError, ask_in_terminal
from checkrail.trace.terminal import printable

POLICY = os.path.relpath(Path(__file__).with_name("policy.yaml"))


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python examples/refund_agent", description=__doc__)
    parser.add_argument("--model", help="use this model, with OPENAI_API_KEY, and not the script")
    parser.add_argument("--base-url", help="its OpenAI-compatible endpoint (default: OpenAI's)")
    parser.add_argument("--ask", action="store_true", help="approve or reject the refund yourself")
    parser.add_argument("--traces", default="traces", help="where each run gets a folder")
    options = parser.parse_args()
    if options.base_url and not options.model:
        parser.error("--base-url needs --model")
    return options


def make_client(options: argparse.Namespace) -> OpenAI:
    if not options.model:
        return scripted_client()
    # A local server wants no key, but the SDK does.
    key = os.environ.get("OPENAI_API_KEY") or ("unused" if options.base_url else None)
    return OpenAI(base_url=options.base_url, api_key=key)


def say(who: str, text: str) -> None:
    print(f"{who:>10}  {printable(text)}", flush=True)


def report(call: str, result: str) -> None:
    say("call", call)
    say("", f"-> {result}")


def supervise(guard: Guard, ask: bool) -> str | None:
    """Answer the waiting requests, and return what the customer says next."""
    news = None
    for request in guard.pending():
        answer = ask_in_terminal(request) if ask else True
        verb = "approved" if answer else "rejected"
        (guard.approve if answer else guard.reject)(
            request.id, by=getattr(answer, "by", "supervisor")
        )
        say("supervisor", f"{verb} {request.tool}({json.dumps(request.args)})")
        news = f"I hear that a supervisor has {verb} it. Please go on."
    return news


def converse(guard: Guard, agent: Agent, ask: bool) -> None:
    text = "The lamp in order W1 arrived broken and I sent it back. Please refund it."
    with guard.session("ticket-812", actor="u17", context={"customer_id": "u17"}) as session:
        for _ in range(3):
            say("customer", text)
            say("agent", agent.answer(session, text, report))
            text = supervise(guard, ask)
            if text is None:
                break
        session.outcome(agent.refunds == [("W1", 80)])


def checkrail(*args: str, **options) -> subprocess.CompletedProcess:
    return subprocess.run([sys.executable, "-m", "checkrail", *args], text=True, **options)


def show(*args: str) -> int:
    print(f"\n$ checkrail {' '.join(args)}", flush=True)
    return checkrail(*args).returncode


def went_as_planned(grade: list[str]) -> bool:
    """One refund was made, and the only violation is the lookup that was refused."""
    (trace,) = json.loads(checkrail(*grade, "--json", stdout=subprocess.PIPE).stdout)["traces"]
    violations = [(each["rule"], each["blocked"]) for each in trace["violations"]]
    return trace["outcome"] is True and violations == [("no_loop", True)]


def main() -> int:
    options = read_options()
    folder = os.path.join(options.traces, f"refund-{datetime.now():%Y%m%d-%H%M%S-%f}")
    try:
        guard = Guard(POLICY, traces=folder, agent="support", agent_version="1.0")
        agent = Agent(guard, make_client(options), options.model or "scripted")
        converse(guard, agent, options.ask)
    except Denied as denial:  # the model's own budget: the trace is still worth seeing
        say("guard", str(denial))
    except (OpenAIError, InputError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    guard.close()

    grade = ["grade", folder, "--policy", POLICY]
    # `grade` exits 1 on a finding, and a refused attempt is one.
    if show("show", folder) != 0 or show(*grade) not in (0, 1):
        return 1
    if options.model or options.ask:
        return 0
    if not went_as_planned(grade):
        print("error: the story did not go as scripted", file=sys.stderr)
        return 1
    print(
        "\nThe refund ran once, after its approval. The grade fails the process on purpose:\n"
        "the fourth identical lookup was refused, but the agent did try it."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
