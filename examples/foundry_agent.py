"""A Foundry agent that reads freely, and asks you before each write.

    toolcrib config foundry --url URL > tool.json
    python examples/foundry_agent.py PROJECT_ENDPOINT MODEL tool.json

It needs the `foundry` extra and `az login`.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from azure.ai.projects import AIProjectClient
from azure.ai.projects.models import MCPTool, PromptAgentDefinition
from azure.identity import AzureCliCredential
from openai.types.responses import ResponseInputParam

INSTRUCTIONS = (
    "You help with customer orders. When a tool answers APPROVAL_REQUIRED, give the user its link, "
    "and repeat the same call once they say that it is approved."
)


def run_chat(
    project: AIProjectClient,
    model: str,
    tool: dict[str, Any],
    questions: Iterable[str],
    approve_call: Callable[[str], bool],
) -> Iterator[str]:
    """Answer each question. `approve_call` decides each call that the tool's `require_approval` covers."""
    definition = PromptAgentDefinition(model=model, instructions=INSTRUCTIONS, tools=[MCPTool(tool)])
    agent = project.agents.create_version("toolcrib-example", definition=definition)
    reference = {"type": "agent_reference", "name": agent.name, "version": agent.version}
    # A request that is sent again could run an allowed write again.
    with project.get_openai_client(max_retries=0) as openai:
        conversation = openai.conversations.create()
        for question in questions:
            pending: ResponseInputParam = [{"role": "user", "content": question}]
            while pending:
                response = openai.responses.create(
                    conversation=conversation.id, input=pending, extra_body={"agent_reference": reference}
                )
                pending = [
                    {
                        "type": "mcp_approval_response",
                        "approval_request_id": item.id,
                        "approve": approve_call(f"{item.name} {item.arguments}"),
                    }
                    for item in response.output
                    if item.type == "mcp_approval_request"
                ]
            yield response.output_text


def confirm_call(call: str) -> bool:
    return input(f"Allow {call!r}? [y/N] ").strip().lower() == "y"


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    endpoint, model, tool_file = sys.argv[1:]
    tool = json.loads(Path(tool_file).read_bytes())
    with AIProjectClient(endpoint, AzureCliCredential()) as project:
        for reply in run_chat(project, model, tool, iter(lambda: input("> "), ""), confirm_call):
            print(reply)
