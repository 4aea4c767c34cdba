"""Tools and their calls, from the forms that data sets have to the one that chat templates take."""

import re
import reprlib
from typing import Any

from sp_train.data.errors import BadRow
from sp_train.data.rows.conversation import ToolCall, Turn
from sp_train.data.rows.values import as_list, decoded, fields_of, first_of


def read_tools(value: Any) -> list[Any] | None:
    tools = [decoded(tool) for tool in as_list(decoded(value) or [])]
    for tool in tools:
        if not isinstance(tool, dict):
            raise BadRow(f"`tools` has {reprlib.repr(tool)}, where a function's JSON schema is needed")
    return [_wrapped(_without_null_keywords(tool)) for tool in tools] or None


def read_calls(value: Any) -> list[ToolCall]:
    """One call or a list of them, as objects or as JSON, which may stand between <tool_call> tags."""
    if isinstance(value, str) and (tagged := re.findall(r"<tool_call>(.*?)</tool_call>", value, re.DOTALL)):
        return [call for text in tagged for call in read_calls(text)]
    return [_call(decoded(call)) for call in as_list(decoded(value))]


def match_results(turns: list[Turn], tools: list[Any] | None) -> None:
    """Names the tool that each result comes from, and drops arguments that are only other tools' nulls."""
    functions = [tool["function"] for tool in tools or () if isinstance(tool.get("function"), dict)]
    schemas = {str(function.get("name")): function.get("parameters") for function in functions}
    unanswered: list[ToolCall] = []
    for turn in turns:
        if turn.role == "assistant":
            turn.calls = [ToolCall(c.name, _declared(c.arguments, schemas.get(c.name)), c.id) for c in turn.calls]
            unanswered = list(turn.calls)
        elif turn.role == "tool" and unanswered:
            call = next(filter(turn.answers, unanswered), unanswered[0])
            unanswered.remove(call)
            turn.name, turn.call_id = turn.name or call.name, turn.call_id or call.id


def _call(value: Any) -> ToolCall:
    """OpenAI writes a call's arguments as a string of JSON, and chat templates take an object."""
    call = fields_of(value, "a tool call")
    function = fields_of(call.get("function", call), "a tool call")
    if not isinstance(function.get("name"), str) or not function["name"].strip():
        raise BadRow("a tool call has no `name`")
    arguments = decoded(first_of(function, "arguments", "parameters", "args", "input") or {})
    id_ = first_of(call, "id", "call_id")
    return ToolCall(function["name"], arguments, None if id_ is None else str(id_))


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    """LLaMA-Factory and OpenAI's older and newer formats list bare functions."""
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    function = {"parameters" if key == "input_schema" else key: item for key, item in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _without_null_keywords(schema: Any) -> Any:
    """A file that was exported from Arrow keeps its nulls. In a schema, null means something only as a value."""
    if isinstance(schema, dict):
        kept = {key: item for key, item in schema.items() if item is not None or key in ("default", "const")}
        return {key: _without_null_keywords(item) for key, item in kept.items()}
    return [_without_null_keywords(item) for item in schema] if isinstance(schema, list) else schema


def _declared(value: Any, schema: Any) -> Any:
    """`value` without the nulls that its `schema` has no property for."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_declared(item, schema.get("items")) for item in value]
    if not isinstance(value, dict) or not isinstance(known := schema.get("properties"), dict):
        return value
    return {key: _declared(item, known.get(key)) for key, item in value.items() if item is not None or key in known}
