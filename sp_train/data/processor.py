"""Loads a model's processor, and gives it the tokens and the chat template that the options ask for."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sp_train.data.errors import DataError
from sp_train.data.options import DataOptions
from sp_train.errors import suggest

# `apply_chat_template` sets these itself, or takes them as its own arguments.
_NOT_ARGUMENTS = ("messages", "tools", "add_generation_prompt", "chat_template", "tokenize", "bos_token", "eos_token")


def load_processor(model: str, *, trust_remote_code: bool = False) -> Any:
    """The model's processor, or its tokenizer if it takes only text."""
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(os.path.expanduser(model), trust_remote_code=trust_remote_code)
    except (OSError, ValueError, ImportError) as error:
        raise DataError(f"The processor or tokenizer of {model} cannot be loaded: {error}") from error


def apply_options(processor: Any, options: DataOptions) -> list[int]:
    """Changes `processor` in place, and returns the ids of the new tokens. A second call changes nothing more."""
    tokenizer = getattr(processor, "tokenizer", processor)
    new_tokens = list(options.new_tokens or ())
    borrowed: list[str] = []
    if options.chat_template:
        template, borrowed = _read_template(options.chat_template, tokenizer)
        processor.chat_template = tokenizer.chat_template = template
    if options.chat_template_kwargs:
        template = _with_defaults(template_owner(processor).chat_template, options.chat_template_kwargs)
        processor.chat_template = tokenizer.chat_template = template
    lacking = [token for token in new_tokens if token not in tokenizer.added_tokens_encoder]
    # A token that the template writes frames the turns, so it is special. Others are kept when text is decoded.
    source = template_source(processor)
    tokenizer.add_tokens([token for token in lacking if token in source], special_tokens=True)
    tokenizer.add_tokens([token for token in lacking if token not in source])
    return sorted(set(tokenizer.convert_tokens_to_ids([*borrowed, *new_tokens])))


def template_owner(processor: Any) -> Any:
    return processor if processor.chat_template else getattr(processor, "tokenizer", processor)


def template_source(processor: Any) -> str:
    """The chat template's text; that of all of them where the model has one for each purpose."""
    template = template_owner(processor).chat_template or ""
    return "\n".join(template.values()) if isinstance(template, dict) else template


def takes_argument(template: str, name: str) -> bool:
    return name.isidentifier() and name not in _NOT_ARGUMENTS and bool(re.search(rf"\b{name}\b", template))


def _read_template(source: str, tokenizer: Any) -> tuple[Any, list[str]]:
    """Reads a template from a file or a model. Also returns the model's tokens that were added to `tokenizer`."""
    path = Path(source).expanduser()
    if path.is_file() or path.suffix in (".jinja", ".j2", ".json"):
        try:
            template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise DataError(f"--chat-template {source} cannot be read: {error}") from error
        if "messages" not in template or path.suffix == ".json":
            raise DataError(f"--chat-template {source} is no Jinja template of `messages`. Name one, or a model.")
        return template, []
    donor = load_processor(source)
    if not (text := template_source(donor)):
        raise DataError(f"--chat-template {source} has no chat template. Name its instruction-tuned version.")
    theirs = getattr(donor, "tokenizer", donor)
    needed = [token for token in theirs.added_tokens_decoder.values() if token.content in text]
    # The model has to stop where the template ends a turn.
    ends_turns = theirs.eos_token and theirs.eos_token in text
    lacking = [token for token in needed if token.content not in tokenizer.added_tokens_encoder]
    tokenizer.add_tokens(lacking)
    if ends_turns:
        tokenizer.eos_token = theirs.eos_token
    return template_owner(donor).chat_template, [token.content for token in lacking]


def _with_defaults(template: Any, arguments: Mapping[str, Any]) -> Any:
    """Writes the arguments into the template, so that whoever serves the saved model renders what was trained on."""
    if not template:
        raise DataError("--chat-template-kwargs needs a chat template, and the model has none. Pass --chat-template.")
    if isinstance(template, dict):
        return {name: _with_defaults(text, arguments) for name, text in template.items()}
    for name in arguments:
        if not takes_argument(template, name):
            words = set(re.findall(r"\w+", template)).difference(_NOT_ARGUMENTS)
            raise DataError(f"--chat-template-kwargs: the chat template takes no {name!r}.{suggest(name, words)}")
    # Jinja drops the line break after a statement, so these lines add nothing to the text.
    lines = "".join(f"{{% set {name} = {name} | default({value!r}) %}}\n" for name, value in arguments.items())
    return template if template.startswith(lines) else lines + template
