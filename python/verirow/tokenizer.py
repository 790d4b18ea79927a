"""The model's tokenizer and chat template, with the most used methods of transformers' tokenizers."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, overload

from . import _native
from ._bodies import BYTES, Body, encode_body
from ._images import has_images, with_image_urls
from ._prompts import is_conversation
from .errors import _invalid
from .inputs import Conversation

Tools = Sequence[Mapping[str, Any]]

# In transformers these arguments change what is returned or rendered, so they must not become template variables.
_UNSUPPORTED_ARGUMENTS = (
    "chat_template",
    "documents",
    "max_length",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "tokenizer_kwargs",
    "truncation",
)


class BatchEncoding(dict[str, list[Any]]):
    """`input_ids` and `attention_mask`, as keys and as attributes. A list of texts gives a list of lists for each."""

    @property
    def input_ids(self) -> list[Any]:
        return self["input_ids"]

    @property
    def attention_mask(self) -> list[Any]:
        return self["attention_mask"]


class Tokenizer:
    """Gives the tokens that the engine itself uses. `LLM.get_tokenizer` returns it, and it outlives the `LLM`.

    Attributes:
        chat_template: The Jinja source of the chat template, if the model has one.
    """

    def __init__(self, native: _native.Tokenizer) -> None:
        self._native = native
        self.chat_template = native.chat_template()
        self.bos_token = native.named_token("bos_token")
        self.eos_token = native.named_token("eos_token")
        self.pad_token = native.named_token("pad_token")
        self.bos_token_id = native.id_of(self.bos_token) if self.bos_token else None
        self.eos_token_id = native.id_of(self.eos_token) if self.eos_token else None
        self.pad_token_id = native.id_of(self.pad_token) if self.pad_token else None

    def __len__(self) -> int:
        """Returns the highest token id plus one."""
        return self._native.vocabulary()

    def __call__(self, text: str | Iterable[str], *, add_special_tokens: bool = True, **options: Any) -> BatchEncoding:
        """Encodes a text or a list of texts. Other `options`, such as `padding`, must be off."""
        for name, value in options.items():
            if value is not None and not (value is False and name in ("padding", "truncation")):
                raise _invalid(name, "is not supported by this tokenizer")
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return BatchEncoding(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(item, add_special_tokens) for item in text]
        return BatchEncoding(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids of a text. With `add_special_tokens`, they include the tokenizer's own, such as BOS."""
        return self._native.encode(text, add_special_tokens)

    def decode(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        """Returns the text of one id, or of a list or an array of ids."""
        if isinstance(ids, BYTES):
            raise _invalid("ids", f"must be token ids; got {type(ids).__name__}")
        plain: Any = ids.tolist() if hasattr(ids, "tolist") else ids
        return self._native.decode([int(plain)] if isinstance(plain, Integral) else list(plain), skip_special_tokens)

    def batch_decode(self, sequences: Iterable[int | Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        """Returns the text of each id, or of each list of ids."""
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    @overload
    def convert_tokens_to_ids(self, tokens: str) -> int | None: ...

    @overload
    def convert_tokens_to_ids(self, tokens: list[str] | tuple[str, ...]) -> list[int | None]: ...

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """Returns the id of a token as the vocabulary spells it, or `None` if it has no such token. A list gives a
        list."""
        if isinstance(tokens, str):
            return self._native.id_of(tokens)
        return [self._native.id_of(token) for token in tokens]

    @overload
    def apply_chat_template(
        self,
        conversation: Conversation,
        tools: Tools | None = None,
        *,
        tokenize: Literal[True] = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> list[int]: ...

    @overload
    def apply_chat_template(
        self,
        conversation: Conversation,
        tools: Tools | None = None,
        *,
        tokenize: Literal[False],
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str: ...

    @overload
    def apply_chat_template(
        self,
        conversation: Sequence[Conversation],
        tools: Tools | None = None,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> list[Any]: ...

    def apply_chat_template(
        self,
        conversation: Any,
        tools: Tools | None = None,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> Any:
        """Renders a chat as `LLM.chat` does, and returns its ids or its text. A list of chats gives a list.

        `variables` go to the template, as in `enable_thinking=False`. A control token that is typed into a message
        stays text in the ids. Encoding the returned text would turn it into that token. A chat with images
        gives only ids, which have all of each image's tokens.
        """
        for name in _UNSUPPORTED_ARGUMENTS:
            if variables.pop(name, None):
                raise _invalid(name, "is not supported by this tokenizer")
        fields = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": variables,
        }

        def render(messages: Conversation) -> str | list[int]:
            # The engine's text of an image is neither the template's placeholder nor all of the image's tokens.
            if not tokenize and has_images(messages):
                raise _invalid("tokenize", "must be true for a chat with images. `generate` takes the ids")
            text, ids = self._render({"messages": with_image_urls(messages), **fields})
            return ids if tokenize else text

        if isinstance(conversation, list | tuple) and conversation and is_conversation(conversation[0]):
            return [render(messages) for messages in conversation]
        return render(conversation)

    def _render(self, body: Body) -> tuple[str, list[int]]:
        """Returns the text and the ids of a `/tokenize` body."""
        return self._native.render(encode_body(body))
