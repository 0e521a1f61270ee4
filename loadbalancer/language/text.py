"""Text to token ids and back, for one model."""

from common.grammar import Grammars
from common.tokenizer import TextFiles, load_tokenizer
from loadbalancer.errors import ApiError, too_long
from loadbalancer.language.compiler import Compiler
from loadbalancer.language.detokenizer import Decoder


class Text:
    def __init__(self, files: TextFiles) -> None:
        self.files, self.end_tokens, self.grammars = files, frozenset(files.end_tokens), Grammars(files)
        self.compiler = Compiler(files)
        self._decoders: dict[frozenset[str] | None, Decoder] = {}
        split = files.split_special_tokens
        self._tokenizer = (
            load_tokenizer(files.tokenizer, split_special_tokens=split) if files.tokenizer else None
        )
        self._widest_token = max(map(len, self._tokenizer.get_vocab())) if self._tokenizer else 0
        added = self._tokenizer.get_added_tokens_decoder() if self._tokenizer else {}
        self.added: dict[str, int] = {token.content: number for number, token in added.items()}
        self.special: dict[int, str] = {
            number: each.content for number, each in added.items() if each.special
        }

    def encode(self, text: str, limit: int, param: str, *, add_special_tokens: bool = True) -> list[int]:
        """Text that could not possibly fit in `limit` tokens is refused unread."""
        if self._tokenizer is None:
            raise ApiError(400, "this model has no tokenizer. Send token ids to /v1/completions.", param)
        if len(text) > limit * self._widest_token:
            raise too_long(f"{len(text)} characters cannot fit in {limit} tokens. Shorten the prompt.", param)
        # Only the batch calls let go of the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: list[int]) -> str:
        """With special tokens spelt out."""
        if self._tokenizer is None:
            return "".join(f" {token}" for token in ids)
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def decoder(self, shown: frozenset[str] | None = frozenset()) -> Decoder:
        """Leaves special tokens out, but for those `shown`. None shows all."""
        if shown not in self._decoders:
            hidden = {
                token for token, text in self.special.items() if shown is not None and text not in shown
            }
            self._decoders[shown] = Decoder(
                lambda ids: self.decode([each for each in ids if each not in hidden]), {}
            )
        return self._decoders[shown]

    def token_bytes(self, token: int) -> bytes:
        """Exactly, though they may be only part of a character."""
        vocabulary = self.grammars.vocabulary
        if vocabulary and token < vocabulary.vocab_size:
            return vocabulary.decode_bytes([token])
        return self.decode([token]).encode()

    def token_text(self, token: int) -> str:
        """Part of a character is spelt as OpenAI does, so that no two tokens look alike."""
        raw = self.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
