import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from checkrail.grading import grade
from checkrail.grading.reports.page import MAX_RUNS
from tests.grading.runs import SHOP_POLICY, call, final, policy, record_shop, run
from tests.support import need, run_cli

HOSTILE = "</script><img src=x onerror=document.title='owned'>[red]\x1b[2J\u202e\x00\"{{7*7}}"
SECRETS = ("ann@example.com", "hunter2hunter2", "sk-proj-" + "a1B2" * 12)
NO_CALLS = policy({"id": "none", "kind": "forbid"})


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    need(program, "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser):
    """Opens page.html offline, and checks afterwards that it loaded nothing and hit no error."""
    context = browser.new_context(offline=True)
    page, requests, errors = context.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open():
        page.goto(Path("page.html").resolve().as_uri())
        return page

    yield open
    context.close()
    assert (len(requests), errors) == (1, [])


def test_the_page_leads_from_a_figure_to_the_offending_step(opened):
    record_shop(120)
    report = grade("traces", SHOP_POLICY, html="page.html", gates="clean_rate>=95%")
    page, counts = opened(), report.summary["quadrants"]
    shown = page.locator(".run:visible")
    assert f"{counts['right_clean']} of them with a sound process" in page.inner_text("h1")
    assert "Failed\tSound process: at least 95%" in page.inner_text("#gates")
    assert "prompt 6" in page.inner_text("#metrics") and "worse" in page.inner_text("#metrics")
    assert shown.count() == 120
    page.click("text=Right but flawed >> nth=0")
    assert shown.count() == counts["right_flawed"]
    page.click("#rules >> text=verified")
    assert shown.count() == next(
        r["traces"] for r in report.summary["rules"] if r["rule"] == "verified"
    )
    page.select_option("[name=quadrant]", "right_flawed")
    page.select_option("[name=group]", label="agent 1.4, prompt 6")
    shown.first.locator("summary").click()
    marked = shown.first.locator(".step.bad", has_text="Broke verified")
    assert marked.is_visible() and "issue_refund" in marked.inner_text()
    assert "verify_identity for the same args.customer_id must succeed first" in marked.inner_text()
    page.click("text=Clear")
    page.fill("[name=text]", "w1003")
    assert shown.count() == 6 and page.inner_text("#shown") == "6 of 120 shown"


def hostile_run(text):
    steps = [
        {"type": "user", "text": text},
        call(text, result=text, **{text: text}) | {"id": text},
        final(text),
    ]
    return run(*steps, id=text, task_id=text, prompt_version=text, outcome=False)


def test_trace_text_stays_text_in_the_page(opened):
    grade(
        [hostile_run(HOSTILE), {"steps": [{"type": HOSTILE}]}],
        NO_CALLS,
        by="prompt_version",
        html="page.html",
    )
    page = opened()
    page.click("summary")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1
    assert "<img src=x" in page.inner_text(".step.bad") and "{{7*7}}" in page.inner_text(
        ".step.bad"
    )
    assert "\u202e" not in page.inner_text("body") and page.title() != "owned"


def test_a_large_report_lists_the_worst_runs_and_keeps_a_rare_rule_in_sight(opened):
    rules = policy(*({"id": tool, "kind": "forbid", "tools": tool} for tool in ("common", "rare")))
    long = run(
        *(call("get", n=n) for n in range(2000)), call("rare"), *[call("get")] * 50, outcome=True
    )
    runs = (
        [run(call("common"), outcome=False)] * 600 + [run(call("get"), outcome=True)] * 600 + [long]
    )
    grade(runs, rules, html="page.html")
    page = opened()
    assert page.locator(".run").count() == MAX_RUNS and "500 worst of 1,201" in page.inner_text(
        "#runs"
    )
    assert page.locator("[data-quadrant=right_clean]").count() == 5
    page.click("#rules >> text=rare")
    page.click(".run:visible summary")
    assert page.locator(".step:visible").count() <= 80 and "rare" in page.inner_text(
        ".step.bad:visible"
    )


def test_trace_text_stays_text_in_the_terminal_and_in_xml():
    Path("run.json").write_text(json.dumps([hostile_run(HOSTILE), {"steps": [{"type": HOSTILE}]}]))
    Path("policy.json").write_text(json.dumps(NO_CALLS))
    done = run_cli(
        "grade", "run.json", "-p", "policy.json", "--by", "prompt_version", "--junit", "junit.xml"
    )
    assert "[red]\\x1b[2J\\u202e" in done.stdout
    assert not set("\x1b\u202e\x00") & set(done.stdout + done.stderr)
    assert "<img" in ElementTree.parse("junit.xml").find(".//failure").text


def test_nothing_printed_or_written_holds_a_secret():
    email, password, key = SECRETS
    leaky = hostile_run(f"{email} {key}")
    leaky["steps"].insert(
        0, call("login", "error", password=password) | {"error": f"bad password {password}"}
    )
    Path("run.json").write_text(
        json.dumps([leaky, {"steps": [{"type": email}]}, {"steps": [{"type": key}]}])
    )
    Path("policy.json").write_text(json.dumps(NO_CALLS))
    Path("cases.json").write_text(
        json.dumps(
            [
                {"calls": [{"tool": "login", "args": {"password": password, "to": email}}]},
                {"task": email},
            ]
        )
    )
    options = ("grade", "run.json", "-p", "policy.json", "--cases", "cases.json", "--by", "task_id")
    runs = [
        run_cli(*options, "--html", "page.html", "--junit", "junit.xml"),
        run_cli(*options, "--json"),
    ]
    texts = [Path(name).read_text() for name in ("page.html", "junit.xml")]
    for text in texts + [done.stdout + done.stderr for done in runs]:
        assert "[email:" in text
        assert [
            secret
            for secret in SECRETS
            if secret[:20].lower().replace("-", "_") in text.lower().replace("-", "_")
        ] == []


def test_a_terminal_gets_a_progress_bar_and_the_json_stays_clean():
    Path("run.json").write_text(json.dumps([run(call("get"))] * 3))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "checkrail", "grade", "run.json", "--json"]
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        timeout=60,
    )
    drawn = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"Grading" in drawn and b"3/3" in drawn
    assert json.loads(done.stdout)["summary"]["traces"] == 3
