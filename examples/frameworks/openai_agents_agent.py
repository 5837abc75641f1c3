"""An OpenAI agent whose refund waits for approval. The model is scripted: no key is needed."""

from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call

from checkrail import Guard
from checkrail_integrations.openai_agents import guard_agent


@function_tool
def refund(order_id: str, amount: float) -> str:
    """Refund an order."""
    print(f"Refunded {amount:g} for {order_id}")
    return "refunded"


call = function_call("refund", {"order_id": "W1", "amount": 80}, call_id="c1")
model = ScriptedModel([[call], [assistant_message("Your refund is made.")]])

agent = Agent(name="support", model=model, tools=[refund])
guard_agent(agent, Guard(), writes=["refund"], answered_by="maria")

config = RunConfig(group_id="ticket-812", tracing_disabled=True)
paused = Runner.run_sync(agent, "Please refund order W1", run_config=config)
print("Waiting:", paused.interruptions[0].arguments)

state = paused.to_state()
state.approve(paused.interruptions[0])
print(Runner.run_sync(agent, state, run_config=config).final_output)
