"""The configuration of a prompt: a single template, or system and user templates."""

from pydantic import Field, PositiveInt

from evalfleet_schemas.config.base import ConfigModel, NonEmptyText


class TruncationConfig(ConfigModel):
    """A limit on the prompt's tokens, enforced by truncating one value."""

    tokens: PositiveInt
    cut: NonEmptyText = Field("input", description="input, row.NAME or steps.NAME")
    tokenizer: NonEmptyText | None = Field(
        None, description="A hub id or directory. By default, tokens are estimated."
    )


class ChatPrompt(ConfigModel):
    """A prompt as messages. Each example becomes a user turn and an assistant turn."""

    system: NonEmptyText | None = None
    user: NonEmptyText
    fit: TruncationConfig | None = None


Prompt = NonEmptyText | ChatPrompt
