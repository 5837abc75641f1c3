"""A Pydantic AI agent whose refund waits for approval. The model is scripted: no key is needed."""

from pydantic_ai import Agent, DeferredToolRequests, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from checkrail import Guard
from checkrail_integrations.pydantic_ai import GuardCapability


def refund(order_id: str, amount: float) -> str:
    """Refund an order."""
    print(f"Refunded {amount:g} for {order_id}")
    return "refunded"


call = ToolCallPart("refund", {"order_id": "W1", "amount": 80}, "c1")
replies = iter([call, TextPart("Your refund is made.")])
model = FunctionModel(lambda messages, info: ModelResponse([next(replies)]))

agent = Agent(
    model,
    tools=[refund],
    output_type=[str, DeferredToolRequests],
    capabilities=[GuardCapability(Guard(), writes=["refund"])],
)

paused = agent.run_sync("Please refund order W1")
print("Waiting:", paused.output.metadata["c1"]["args"])

answers = paused.output.build_results(approvals={"c1": True}, answered_by={"c1": "maria"})
done = agent.run_sync(message_history=paused.all_messages(), deferred_tool_results=answers)
print(done.output)
