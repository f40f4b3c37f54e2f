"""An Agent Framework agent that must read an order before it refunds it.

The server enforces that, and the approval, whatever the model tries: see `refund_order` in tools/orders.

    toolcrib serve --dev
    python examples/refund_agent.py http://localhost:7071/runtime/webhooks/mcp

It needs `agent-framework-openai` and `tenacity`, with that client's settings for a model.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from agent_framework import Agent, MCPStreamableHTTPTool, Message

INSTRUCTIONS = (
    "You help with customer orders. When a call fails, do what its hint says. When it answers "
    "APPROVAL_REQUIRED, give the user the link, and repeat the same call once they say that it is approved."
)


def connect(url: str) -> MCPStreamableHTTPTool:
    """`toolcrib config agent-framework` writes this function for your own app."""
    key = os.environ.get("TOOLCRIB_KEY")
    return MCPStreamableHTTPTool(
        "toolcrib",
        url,
        static_headers={"x-functions-key": key} if key else None,
        allowed_tools=["get_order_status", "refund_order"],
        approval_mode={"never_require_approval": ["get_order_status"], "default": "always_require"},
        load_prompts=False,
    )


async def run_chat(
    client: Any,
    url: str,
    questions: Iterable[str],
    approve_call: Callable[[str], bool],
    write_reply: Callable[[str], None],
) -> None:
    """Answer each question with any chat client. `approve_call` decides on each write before it is sent."""
    # Otherwise the model reads only "Function failed", with no hint and no link.
    client.function_invocation_configuration["include_detailed_errors"] = True
    async with connect(url) as tools:
        agent = Agent(client, INSTRUCTIONS, tools=tools)
        session = agent.create_session()
        for question in questions:
            response = await agent.run(question, session=session)
            while response.user_input_requests:
                decisions = [
                    request.to_function_approval_response(approve_call(f"{call.name} {call.arguments}"))
                    for request in response.user_input_requests
                    if (call := request.function_call)
                ]
                response = await agent.run(Message("user", decisions), session=session)
            write_reply(response.text)


def confirm_call(call: str) -> bool:
    return input(f"Allow {call!r}? [y/N] ").strip().lower() == "y"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    from agent_framework.openai import OpenAIChatClient

    asyncio.run(run_chat(OpenAIChatClient(), sys.argv[1], iter(lambda: input("> "), ""), confirm_call, print))
