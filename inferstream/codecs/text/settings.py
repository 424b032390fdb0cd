"""What a text model's files, those of sentence-transformers among them, say about using it."""

from typing import Annotated, Any, Literal

import tokenizers
from msgspec import Meta, Struct

from inferstream.codecs.shared.model_files import ModelFiles
from inferstream.config.models import ModelConfig
from inferstream.errors import SetupError

_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "lasttoken": "last"}


class _Defaults(Struct):
    """config_sentence_transformers.json."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if self.default_prompt_name is not None and self.default_prompt_name not in self.prompts:
            raise ValueError("its `default_prompt_name` is not among its `prompts`")


class TextSettings:
    """The tokenizer, and what the configuration or else the model's own files say about using it.

    The length in `tokenizer.json` is ignored, since it is often not the one that the model was trained with.
    """

    def __init__(self, config: ModelConfig) -> None:
        files = ModelFiles("tokenizer", config.tokenizer or "", "tokenizer.json")
        usage, sentences = files.json("tokenizer_config.json"), files.json("sentence_bert_config.json")
        if "message" in sentences.get("modality_config", ()) or sentences.get("processing_kwargs"):
            raise SetupError(
                "tokenizer: its sentence_bert_config.json asks for a chat template or `processing_kwargs`, "
                "which are not applied; serve it with a `codec` of your own"
            )
        self._read_tokenizer(files, usage, lower_case=bool(sentences.get("do_lower_case")))

        listed = files.json("modules.json", list[dict[str, Any]])
        self.modules = {module.get("type", "").rpartition(".")[2]: module.get("path") for module in listed}
        """The steps of a sentence-transformers model."""
        defaults = files.json("config_sentence_transformers.json", _Defaults) if listed else _Defaults()
        self.prompt: str = defaults.prompts.get(defaults.default_prompt_name or "") or ""
        """What precedes each text."""
        self.truncate_dim: int | None = defaults.truncate_dim
        self.normalize = config.normalize if config.normalize is not None or not listed else "Normalize" in self.modules
        pooler = files.json(f"{self.modules['Pooling']}/config.json") if "Pooling" in self.modules else {}
        self.pooling = config.pooling or _pooling(pooler)
        self.unpooled = self._prompt_tokens() if self.prompt and not pooler.get("include_prompt", True) else 0
        """How many tokens at the start are left out of the pooling."""
        self.max_tokens: int | None = config.max_tokens or sentences.get("max_seq_length")
        if not self.max_tokens and (listed or config.task != "embedding"):
            # A tokenizer that knows no limit writes 10**30.
            stated = usage.get("model_max_length"), files.json("config.json").get("max_position_embeddings")
            self.max_tokens = min((limit for limit in stated if limit and limit < 10**9), default=None)

        needed = ("max_tokens", "normalize") if config.task == "embedding" else ("max_tokens",)
        if missing := [key for key in needed if getattr(self, key) is None]:
            raise SetupError(
                f"{missing[0]}: the files of {config.tokenizer} do not say; set it, "
                "or let `tokenizer` name the model's whole folder, with any sentence-transformers files"
            )

    def _read_tokenizer(self, files: ModelFiles, usage: dict[str, Any], *, lower_case: bool) -> None:
        try:
            tokenizer = tokenizers.Tokenizer.from_str(files.text(files.main))
            self.pad_id = tokenizer.padding.pad_id if tokenizer.padding else 0
            tokenizer.padding = tokenizer.truncation = None
            if lower_case:
                steps = [tokenizers.normalizers.Lowercase(), tokenizer.normalizer]
                tokenizer.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
            self.tokenizer = tokenizer.compile()
        except ValueError as error:
            raise SetupError(f"tokenizer: cannot read {files.main}: {error}") from error
        if pad := usage.get("pad_token"):
            self.pad_id = self.tokenizer.token_to_id(pad["content"] if isinstance(pad, dict) else pad) or 0
        self.cut_side: Literal["left", "right"] = "left" if usage.get("truncation_side") == "left" else "right"

    def _prompt_tokens(self) -> int:
        """With the special tokens before it, and without one that ends every text."""
        ids = self.tokenizer.encode(self.prompt).ids
        return len(ids) - (ids[-1:] == self.tokenizer.encode("").ids[-1:] != [])


def _pooling(settings: dict[str, Any]) -> str | None:
    chosen = [key.removeprefix("pooling_mode_") for key, value in settings.items() if value and "pooling_mode_" in key]
    mode = str(settings.get("pooling_mode") or "+".join(chosen))
    return mode if mode in _POOLINGS.values() else _POOLINGS.get(mode)
