from typing import Annotated

import typer

from checkrail.cli.operating import (
    AsJson,
    By,
    StoreUrl,
    Traces,
    name_of,
    operating_on,
    print_call,
    print_json,
    spell_time,
)
from checkrail.trace.terminal import printable

RequestId = Annotated[str, typer.Argument(metavar="ID", help="As `approvals list` shows it.")]


def list_requests(store: StoreUrl, as_json: AsJson = False) -> None:
    """Show the calls that wait for approval, oldest first, with their real arguments.

    Example: checkrail approvals list --store sqlite:///state.db
    """
    with operating_on(store) as (guard, _):
        requests = guard.pending()
    if as_json:
        print_json(requests)
        return
    for request in requests:
        details = {
            "session": request.session_id,
            "actor": request.actor,
            "why": f"{request.reason} (rule {', '.join(request.rules)})",
            "asked": spell_time(request.asked_at),
            "expires": spell_time(request.expires_at),
        }
        print_call(request.id, request.tool, request.args, details)
    if not requests:
        print("No call is waiting for approval.")


def approve(id: RequestId, store: StoreUrl, by: By = None, traces: Traces = None) -> None:
    """Approve a request. Its call runs, once, when the agent makes it again.

    Example: checkrail approvals approve 9f3c2a7d41b0e6c8 --store sqlite:///state.db --by dana
    """
    name = name_of(by)
    with operating_on(store, traces) as (guard, _):
        guard.approve(id, by=name)
    print(printable(f"{id} is approved by {name}."))


def reject(
    id: RequestId,
    store: StoreUrl,
    by: By = None,
    reason: Annotated[str | None, typer.Option(help="Why. The model is told.")] = None,
    traces: Traces = None,
) -> None:
    """Reject a request. Its call stays refused until the next user turn.

    Example: checkrail approvals reject 9f3c2a7d41b0e6c8 --store sqlite:///state.db --reason "Paid"
    """
    name = name_of(by)
    with operating_on(store, traces) as (guard, _):
        guard.reject(id, by=name, reason=reason)
    print(printable(f"{id} is rejected by {name}."))


def register(app: typer.Typer) -> None:
    approvals = typer.Typer(
        no_args_is_help=True,
        help="List, approve and reject the calls that wait for approval.\n\n"
        "Example: checkrail approvals list --store sqlite:///state.db",
    )
    approvals.command("list")(list_requests)
    approvals.command()(approve)
    approvals.command()(reject)
    app.add_typer(approvals, name="approvals")
