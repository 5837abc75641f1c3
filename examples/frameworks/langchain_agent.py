"""A LangChain agent whose refund waits for approval. The model is scripted: no key is needed."""

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from checkrail import Guard
from checkrail_integrations.langchain import GuardMiddleware


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **settings):
        return self


def refund(order_id: str, amount: float) -> str:
    """Refund an order."""
    print(f"Refunded {amount:g} for {order_id}")
    return "refunded"


call = {"id": "c1", "name": "refund", "args": {"order_id": "W1", "amount": 80}}
model = ScriptedModel(messages=iter([AIMessage("", tool_calls=[call]), "Your refund is made."]))

guarding = GuardMiddleware(Guard(), writes=["refund"])
agent = create_agent(model, [refund], middleware=[guarding], checkpointer=InMemorySaver())

thread = {"configurable": {"thread_id": "ticket-812"}}
paused = agent.invoke({"messages": [("user", "Please refund order W1")]}, thread)
print("Waiting:", paused["__interrupt__"][0].value["args"])

done = agent.invoke(Command(resume={"approved": True, "by": "maria"}), thread)
print(done["messages"][-1].text)
