"""What no template shows: formats that an operator names, and the habits of some models."""

from msgspec.structs import replace

from loadbalancer.text.formats import ID, INDEX, Calls, Format, Pairs, Wrap

_NAMED, _ARGUMENTS = '{"name": "', '", "arguments": '
_PYTHON = Pairs("", "=", ", ", words=("True", "False", "None"))


def _each(
    opener: str, middle: str, closer: str, pairs: Pairs | None = None, gap: str = "", around: Wrap = ("", "")
) -> Calls:
    return Calls(around[0] + opener, middle, closer + gap + opener, closer + around[1], pairs)


def _listed(before: str, after: str = "") -> Calls:
    return replace(
        _each(_NAMED, _ARGUMENTS, "}", None, ", ", (f"{before}[", f"]{after}")), anywhere=bool(before)
    )


def _python(before: str = "", after: str = "") -> Calls:
    return Calls(f"{before}[", "(", "), ", f")]{after}", _PYTHON, anywhere=bool(before))


def _tags(key: str, assign: str, text: Wrap, other: Wrap | None = None, gap: str = "\n") -> Pairs:
    return Pairs(key, assign, gap + key, gap, text, other or text)


def _deepseek(name: str) -> str:
    return f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")


def _dsml(block: str) -> Calls:
    tag = "\uff5cDSML\uff5c"
    text, other = ((f'{flag}">', f"</{tag}parameter>") for flag in ("true", "false"))
    pairs, around = (
        _tags(f'<{tag}parameter name="', '" string="', text, other),
        (f"<{tag}{block}>\n", f"\n</{tag}{block}>"),
    )
    return _each(f'<{tag}invoke name="', '">\n', f"</{tag}invoke>", pairs, "\n", around)


def _harmony(opener: str) -> Calls:
    middles = r"(?:\s*(?:<\|channel\|>|<\|constrain\|>|\w++))*?\s*<\|message\|>"
    return Calls(opener, " <|constrain|>json<|message|>", None, "<|call|>", other_middles=middles)


_BEGIN, _SEPARATOR, _END, *_ALL = map(
    _deepseek, ("call begin", "sep", "call end", "calls begin", "calls end")
)
_LLAMA = Calls(_NAMED, '", "parameters": ', "}; " + _NAMED, "}", anywhere=False)
_AGAIN = "<|end|><|start|>assistant"
_GLM = _tags("<arg_key>", "</arg_key>\n<arg_value>", ("", "</arg_value>"))
_QUOTE = '<|"|>'

HERMES = _each(f"<tool_call>\n{_NAMED}", _ARGUMENTS, "}\n</tool_call>", gap="\n")
CALLS: dict[str, tuple[Calls, ...]] = {
    "hermes": (HERMES,),
    "llama3": (_LLAMA, replace(_LLAMA, opener=f"<|python_tag|>{_NAMED}", anywhere=True)),
    "mistral": (
        _listed("[TOOL_CALLS]"),
        replace(_each("[TOOL_CALLS]", "[ARGS]", ""), other_middles=r"\s*"),
        _each("[TOOL_CALLS]", f"[CALL_ID]{ID}[ARGS]", ""),
    ),
    "deepseek": (
        _each(_BEGIN, _SEPARATOR, _END, None, "", (_ALL[0], _ALL[1])),
        _each(f"{_BEGIN}function{_SEPARATOR}", "\n```json\n", f"\n```{_END}", None, "\n", (_ALL[0], _ALL[1])),
    ),
    "deepseekv32": (_dsml("function_calls"),),
    "deepseekv4": (_dsml("tool_calls"),),
    "qwen3_coder": (
        _each(
            "<tool_call>\n<function=",
            ">\n",
            "</function>\n</tool_call>",
            _tags("<parameter=", ">", ("\n", "\n</parameter>")),
            "\n",
        ),
    ),
    "glm": (_each("<tool_call>", "\n", "</tool_call>", _GLM, "\n"),),
    "minimax_m2": (
        _each(
            '<invoke name="',
            '">\n',
            "</invoke>",
            _tags('<parameter name="', '">', ("", "</parameter>")),
            "\n",
            ("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
        ),
    ),
    "kimi_k2": (
        _each(
            "<|tool_call_begin|>functions.",
            f":{INDEX}<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
            around=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        ),
    ),
    "gpt-oss": tuple(
        _harmony(f"{start}{channel} to=functions.")
        for channel in ("<|channel|>commentary", "<|channel|>analysis", "")
        for start in ("", _AGAIN)
    ),
    "gemma4": (
        _each(
            "<|tool_call>call:", "{", "}<tool_call|>", Pairs("", ":", ",", "", (_QUOTE, _QUOTE), nested=True)
        ),
    ),
    "pythonic": (_python(), _python("<|python_start|>", "<|python_end|>")),
    "lfm2": (_python("<|tool_call_start|>", "<|tool_call_end|>"),),
    "granite": (_listed("<|tool_call|>"),),
    "phi4_mini_json": (_listed("functools"),),
}
THOUGHTS: dict[str, Wrap] = {
    "think": ("<think>", "\n</think>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gpt-oss": ("<|channel|>analysis<|message|>", _AGAIN),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "kimi": ("\u25c1think\u25b7", "\u25c1/think\u25b7"),
    "seed_oss": ("<seed:think>", "</seed:think>"),
}
_HARMONY_ANSWERS = tuple(
    f"{start}<|channel|>{channel}<|message|>"
    for channel in ("final", "commentary", "final <|constrain|>json")
    for start in ("", _AGAIN)
)


def hinted(hints: str) -> tuple[Calls, ...]:
    """For a template that writes no calls, by a marker that it mentions or that its tokenizer has."""
    signs = {"<|tool_call_start|>": "lfm2", "<|tool_call|>": "granite", "<tool_call>": "hermes"}
    signs |= {
        "[TOOL_CALLS]": "mistral",
        _ALL[0]: "deepseek",
        "<|tool_call_begin|>": "kimi_k2",
        "<|python_tag|>": "llama3",
    }
    return next((CALLS[name] for sign, name in signs.items() if sign in hints), ())


def with_habits(form: Format) -> Format:
    """Adds what models write that their templates would not."""
    calls = list(form.calls)
    if form.thought == THOUGHTS["gpt-oss"] or CALLS["gpt-oss"][0] in calls:
        calls += CALLS["gpt-oss"] if calls else ()
        form = replace(form, thought=THOUGHTS["gpt-oss"], answer_openers=_HARMONY_ANSWERS, answer_closer="")
    if any(each.unspaced == _LLAMA.unspaced for each in calls):
        calls += CALLS["llama3"]
    for each in form.calls:
        # Of two opening tags, a model may leave the outer one out.
        outer, end, inner = each.opener.lstrip().partition(">")
        if outer.startswith("<") and end and inner.lstrip().startswith("<") and each.between:
            calls.append(replace(each, opener=inner))
    distinct: dict[str, Calls] = {}
    for each in calls:
        distinct.setdefault(each.unspaced, each)
    return replace(form, calls=tuple(distinct.values()))
