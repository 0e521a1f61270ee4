"""Requests in the shapes that Codex and Claude Code send, and checks of replies by the SDKs' own types."""

import json

from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

TYPES = {
    "/v1/responses": (TypeAdapter(Response), TypeAdapter(ResponseStreamEvent)),
    "/v1/messages": (TypeAdapter(Message), TypeAdapter(RawMessageStreamEvent)),
}
COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
PATCH = "*** Begin Patch\n*** Add File: a.txt\n+é\n*** End Patch"
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


def valid_reply(route, body):
    TYPES[route][0].validate_json(body, strict=True)
    return json.loads(body)


def events_of(stream):
    found = []
    for event in stream.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


def valid_events(route, stream):
    found = events_of(stream)
    for event in found:
        TYPES[route][1].validate_json(json.dumps(event), strict=True)
    if route == "/v1/responses":
        assert [event["sequence_number"] for event in found] == list(range(len(found)))
    return found


def codex(turns):
    """Its request after that many rounds of calls."""

    def says(role, *texts):
        kind = "output_text" if role == "assistant" else "input_text"
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text} for text in texts]}

    items = [
        says("developer", "<permissions instructions>Write only here.</permissions instructions>"),
        says(
            "user", "# AGENTS.md instructions", "<environment_context><cwd>/src</cwd></environment_context>"
        ),
        says("user", "Mend the test."),
    ]
    spaced = {"namespace": "mcp__docs"}
    for turn in range(turns):
        shell, patch, look = (f"call_{turn}{each:023}" for each in range(3))
        thought = [{"type": "reasoning_text", "text": f"Thought {turn}."}]
        items += [
            {"type": "reasoning", "summary": [], "content": thought, "encrypted_content": None},
            says("assistant", "I will look.") | {"phase": "commentary"},
            {"type": "function_call", "name": "exec_command", "arguments": '{"cmd":"ls"}', "call_id": shell},
            {"type": "custom_tool_call", "name": "apply_patch", "input": PATCH, "call_id": patch},
            {"type": "function_call_output", "call_id": shell, "output": f"listing {turn}"},
            {"type": "custom_tool_call_output", "call_id": patch, "output": "Done."},
            {"type": "function_call", "name": "find", "arguments": "{}", "call_id": look} | spaced,
            {"type": "function_call_output", "call_id": look, "output": says("user", "None.")["content"]},
            says("developer", f"Approved prefix {turn}."),
        ]  # fmt: skip
    function = {"type": "function", "description": "Runs it.", "strict": False, "parameters": COMMAND}
    find = function | {"name": "find"}
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)+/'}
    return {
        "instructions": "You are a coding agent.",
        "input": items,
        "tools": [
            function | {"name": "exec_command"},
            {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": grammar},
            {"type": "namespace", "name": "mcp__docs", "description": "Docs.", "tools": [find]},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"} if turns else {"effort": "medium"},
        "text": {"verbosity": "low"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "0199aa00-0000-7000-8000-000000000000",
        "client_metadata": {"x-codex-installation-id": "0"},
    }  # fmt: skip


def claude_code(turns):
    """Its request after that many rounds of calls."""

    def text(words):
        return {"type": "text", "text": words}

    task = text("Mend the test.")
    messages = [
        {"role": "user", "content": [text("<system-reminder>Be brief.</system-reminder>"), task]},
        {"role": "system", "content": "Available agent types: none."},
    ]  # fmt: skip
    for turn in range(turns):
        first, second = (f"toolu_{turn}{each:023}" for each in range(2))
        calls = [
            {"type": "tool_use", "id": each, "name": "Bash", "input": {"cmd": "ls"}}
            for each in (first, second)
        ]
        thought = {"type": "thinking", "thinking": f"Thought {turn}.", "signature": "EqQB"}
        results = [
            {"type": "tool_result", "tool_use_id": first, "content": f"listing {turn}", "is_error": False},
            {"type": "tool_result", "tool_use_id": second, "content": [text("Denied.")], "is_error": True},
            text("<system-reminder>The list of tasks is empty.</system-reminder>"),
        ]
        messages += [
            {"role": "assistant", "content": [thought, text("I will look."), *calls]},
            {"role": "user", "content": results},
            {"role": "system", "content": f"<total_tokens>{9000 - turn} tokens left</total_tokens>"},
        ]
    messages[-1]["content"] = [text(messages[-1]["content"]) | EPHEMERAL]
    schema = COMMAND | {
        "additionalProperties": False,
        "$schema": "https://json-schema.org/draft/2020-12/schema",
    }
    return {
        "system": [
            text(
                f"x-anthropic-billing-header: cc_version=2.1.0.{turns}; cc_entrypoint=cli; cch=a{turns}f3e;"
            ),
            text("You are a coding agent.") | EPHEMERAL,
            text("Work in /src.") | EPHEMERAL,
        ],
        "messages": messages,
        "tools": [{"name": "Bash", "description": "Runs it.", "input_schema": schema}],
        "metadata": {"user_id": '{"session_id": "0"}'},
        "max_tokens": 32000,
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    }
