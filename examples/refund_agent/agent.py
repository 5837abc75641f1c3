"""A support agent: three guarded tools, and a hand-written loop on the OpenAI SDK."""

from checkrail import Guard, Session

INSTRUCTIONS = (
    "You are a shop's support agent. Look an order up before you refund it. "
    "If a tool is refused, do as its message says."
)
MAX_STEPS = 12

ORDERS = {
    "W1": {
        "customer_id": "u17",
        "email": "dana@example.com",
        "item": "Desk lamp",
        "total": 80,
        "status": "delivered",
    }
}


def describe(name: str, description: str, **types: str) -> dict:
    properties = {parameter: {"type": kind} for parameter, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    describe("get_order", "Look an order up.", order_id="string"),
    describe("track_return", "Say where an order's return parcel is.", order_id="string"),
    describe("issue_refund", "Refund an order.", order_id="string", amount="number"),
]


class Agent:
    def __init__(self, guard: Guard, client, model: str) -> None:
        self.client, self.model = guard.wrap(client), model
        self.messages = [{"role": "system", "content": INSTRUCTIONS}]
        self.refunds = []

        @guard.tool
        def get_order(order_id: str) -> dict:
            return ORDERS.get(order_id, {"error": "no such order"})

        @guard.tool
        def track_return(order_id: str) -> str:
            return "in transit"

        @guard.tool(write=True)
        def issue_refund(order_id: str, amount: float) -> str:
            self.refunds.append((order_id, amount))
            return f"Refunded {amount:.2f} for order {order_id}."

    def answer(self, session: Session, text: str, report) -> str:
        """Take one user turn to its reply. `report` hears of each call and its result."""
        session.user(text)
        self.messages.append({"role": "user", "content": text})
        for _ in range(MAX_STEPS):
            reply = self.client.chat.completions.create(
                model=self.model, messages=self.messages, tools=session.allowed_tools(TOOLS)
            )
            message = reply.choices[0].message
            self.messages.append(message.model_dump(exclude_none=True))
            if not message.tool_calls:
                session.final(message.content or "", determined=bool(self.refunds))
                return message.content or ""
            results = session.run_tools(reply)
            self.messages += results
            for call, result in zip(message.tool_calls, results, strict=True):
                report(f"{call.function.name}({call.function.arguments})", result["content"])
        return f"(no answer after {MAX_STEPS} steps)"
