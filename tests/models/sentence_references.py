"""Saves a small random model with several of sentence-transformers' settings, and records what that library gives.

It runs in the environment that has torch. The tokenizer works on bytes, so spaces and letter case count.
"""

import json
import sys
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

TEXTS = ["plain", "  space around\n", "", "ΟΔΟΣ <S> Upper", "long " * 20 + "end"]
PROMPT = {"prompts": {"query": "Query: ", "document": "Passage: "}, "default_prompt_name": "query"}
CASES = {
    "plain": {},
    "prompt": {"model": PROMPT},
    "unchosen prompts": {"model": {"prompts": PROMPT["prompts"]}},
    "truncate_dim": {"model": {"truncate_dim": 5}},
    "lower case": {"model": PROMPT, "transformer": {"do_lower_case": True}},
    "cut at the left": {"tokenizer": {"truncation_side": "left"}},
    **{
        f"{mode} without the prompt": {"model": PROMPT, "pooling": {"pooling_mode": mode, "include_prompt": False}}
        for mode in ("mean", "max", "cls", "lasttoken")
    },
}


def save(folder, case):
    words = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=48, **special).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    modules = [Transformer(str(folder)), Pooling(16, **case.get("pooling", {})), Normalize()]
    SentenceTransformer(modules=modules, **case.get("model", {})).save(str(folder), create_model_card=False)
    for part, name in {"transformer": "sentence_bert_config.json", "tokenizer": "tokenizer_config.json"}.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | case.get(part, {})))


def record(folder):
    model, answers = SentenceTransformer(str(folder), device="cpu"), []
    for text in TEXTS:
        (steps,) = model.encode([text], output_value=None)
        answers.append(
            {
                "text": text,
                "ids": steps["input_ids"].tolist(),
                "tokens": steps["token_embeddings"].tolist(),
                "vector": model.encode([text])[0].tolist(),
                "normalized": model.encode([text], normalize_embeddings=True)[0].tolist(),
            }
        )
    (folder / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, case in CASES.items():
        save(Path(sys.argv[1], name), case)
        record(Path(sys.argv[1], name))
