"""From an API's list of items or blocks, to messages that any chat template takes."""

import base64
import contextlib

from loadbalancer.text.chat import Json

REMINDER, END_REMINDER = "<system-reminder>", "</system-reminder>"
PACKED = "kvbaton.1."


class Transcript:
    """What is added later changes nothing before the last message, so a growing chat keeps its cache."""

    def __init__(self) -> None:
        self._messages: list[Json] = []  # each text is still a list of pieces

    def system(self, text: str) -> None:
        """Templates refuse a late system message, or move it to the top. So it joins the turn before it."""
        if not text:
            return
        if self._role in (None, "system"):
            self._turn("system")["content"].append(text)
            return
        text = text if text.lstrip().startswith(REMINDER) else f"{REMINDER}\n{text}\n{END_REMINDER}"
        self._turn("tool" if self._role == "tool" else "user")["content"].append(text)

    def user(self, text: str) -> None:
        self._turn("user")["content"].append(text)

    def assistant(self, text: str) -> None:
        self._turn("assistant")["content"].append(text)

    def reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, text: str) -> None:
        self._messages.append({"role": "tool", "content": [text], "tool_call_id": call_id})

    def messages(self) -> list[Json]:
        return list(map(_joined, self._messages))

    @property
    def _role(self) -> str | None:
        return self._messages[-1]["role"] if self._messages else None

    def _turn(self, role: str) -> Json:
        """Many templates want the roles to alternate."""
        if self._role != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def _joined(message: Json) -> Json:
    joined = message | {
        name: "\n\n".join(filter(None, message[name]))
        for name in ("content", "reasoning_content")
        if name in message
    }
    if "tool_calls" in joined and not joined["content"]:
        del joined["content"]
    return joined


def packed(reasoning: str) -> str:
    """For a field that clients send back unread. It is not encrypted."""
    return PACKED + base64.b64encode(reasoning.encode()).decode()


def unpacked(field: str) -> str:
    """Empty if another server wrote it."""
    with contextlib.suppress(ValueError):
        if field.startswith(PACKED):
            return base64.b64decode(field.removeprefix(PACKED)).decode()
    return ""
