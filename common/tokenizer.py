"""A model's text side, as one value. Workers read it from disk, and pass it to load balancers."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from common.errors import UserError
from common.fingerprint import TextFingerprint
from common.hub import read_json
from common.messages import Sampling

MODELS_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)
STAGES = ("normalizer", "pre_tokenizer", "model", "decoder")
COPIED = (
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)


class TextFiles(msgspec.Struct, frozen=True):
    tokenizer: str | None  # tokenizer.json, with the tokens that transformers adds to it
    chat_template: str | None
    special_tokens: dict[str, str]  # as templates know them, such as bos_token
    end_tokens: list[int]
    sampling: Sampling = Sampling(temperature=1.0)  # for a request that does not say
    tool_template: str | None = None  # for a chat with tools, if the model has one apart
    split_special_tokens: bool = False  # the one setting that tokenizer.json cannot hold
    response_template: str | None = None  # as JSON: how its tokenizer says that replies are parsed

    def fingerprint(self) -> TextFingerprint:
        vocabulary = self.tokenizer, self.end_tokens
        return TextFingerprint(_digest(vocabulary), _digest(msgspec.structs.replace(self, tokenizer=None)))


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def read_text_files(folder: Path) -> TextFiles:
    """It imports transformers, and so torch: only workers call it."""
    ends = _end_tokens(folder / "config.json") | _end_tokens(folder / "generation_config.json")
    sampling = _sampling(folder / "generation_config.json")
    if not (folder / "tokenizer.json").exists():
        return TextFiles(None, None, {}, sorted(ends), sampling)
    loaded = _as_transformers_loads_it(folder)
    if loaded.init_kwargs.get("sanitize_control_tokens"):
        raise UserError(
            f"sanitize_control_tokens in {folder / 'tokenizer_config.json'} is not supported. "
            "Take it out, and special tokens in a message will be read as such."
        )
    ends |= {loaded.eos_token_id} - {None}
    chat = loaded.chat_template
    named = chat if isinstance(chat, dict) else {"default": chat}
    templates = {name: source for name, source in named.items() if isinstance(source, str)}
    replies = read_json(folder / "tokenizer_config.json").get("response_template")
    return TextFiles(
        _with_the_files_own_stages(loaded.backend_tokenizer.to_str(), folder),
        templates.get("default"),
        {name: str(token) for name, token in loaded.special_tokens_map.items()},
        sorted(ends),
        sampling,
        templates.get("tool_use"),
        bool(loaded.split_special_tokens),
        msgspec.json.encode(replies).decode() if replies else None,
    )


def _end_tokens(path: Path) -> set[int]:
    listed = read_json(path).get("eos_token_id")
    return {token for token in (listed if isinstance(listed, list) else [listed]) if isinstance(token, int)}


def _with_the_files_own_stages(rebuilt: str, folder: Path) -> str:
    """transformers rebuilds these from the class's name, and can lose what the model was trained with."""
    own = load_tokenizer(_read(folder / "tokenizer.json") or "")
    wants_space = read_json(folder / "tokenizer_config.json").get("add_prefix_space")
    adds_space = "".join(own.encode("a", add_special_tokens=False).tokens).startswith(("\u2581", "\u0120"))
    if wants_space not in (None, adds_space):
        return rebuilt
    stages = msgspec.json.decode(own.to_str(), type=dict[str, msgspec.Raw])
    settled = msgspec.json.decode(rebuilt, type=dict[str, msgspec.Raw])
    return msgspec.json.encode(settled | {name: stages[name] for name in STAGES}).decode()


def _as_transformers_loads_it(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    model, settings = read_json(folder / "config.json"), read_json(folder / "tokenizer_config.json")
    # A model's own code is never run.
    model.pop("auto_map", None)
    settings.pop("auto_map", None)
    for name, token in settings.items():
        if name.endswith("_token") and isinstance(token, dict):
            token.setdefault("__type", "AddedToken")  # transformers fails without it
    names = {key: model[key] for key in ("model_type", "model_name", "tokenizer_class") if key in model}
    # The family's own config class takes over a second to import, and counts only if no class is named.
    config = PreTrainedConfig(**names) if (names | settings).get("tokenizer_class") or not names else None
    # A copy of just these files, so that a full folder gives what a download does.
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary)
        (copy / "additional_chat_templates").mkdir()
        (copy / "config.json").write_bytes(msgspec.json.encode(model))
        (copy / "tokenizer_config.json").write_bytes(msgspec.json.encode(settings))
        for name in COPIED:
            if name in ("special_tokens_map.json", "added_tokens.json"):
                read_json(folder / name)  # its refusal names the file
            if (source := _read(folder / name)) is not None:
                (copy / name).write_text(source, "utf-8")
        try:
            loaded = AutoTokenizer.from_pretrained(copy, config=config, trust_remote_code=False)
            if not loaded.is_fast:
                raise ValueError(f"{type(loaded).__name__} does not use tokenizer.json")
        except Exception as error:  # tokenizers raises nothing narrower
            raise UserError(
                f"cannot read {folder / 'tokenizer.json'} with its tokenizer_config.json: {error!s:.300}. "
                "Download them again."
            ) from None
    return loaded


def _sampling(path: Path) -> Sampling:
    config, fields = read_json(path), msgspec.structs.asdict(Sampling(temperature=1.0))
    fields |= {name: config[name] for name in MODELS_DEFAULTS if config.get(name) is not None}
    fields["top_k"] = 0 if fields["top_k"] == -1 else fields["top_k"]
    kinds = {field.name: field.type for field in msgspec.structs.fields(Sampling)}
    for name in MODELS_DEFAULTS:
        try:
            fields[name] = msgspec.convert(fields[name], kinds[name], strict=False)
        except msgspec.ValidationError as error:
            raise UserError(
                f"{name} in {path} is {config[name]!r}: {error}. Correct it, or take it out."
            ) from None
    return Sampling(**fields)


def load_tokenizer(source: str, *, split_special_tokens: bool = False) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(source)
    # Some files keep these from training.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = split_special_tokens
    return tokenizer


def _read(path: Path) -> str | None:
    try:
        return path.read_text("utf-8-sig") if path.exists() else None
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}. Download it again.") from None
