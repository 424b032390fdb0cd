"""The settings in a sentence-transformers folder, against that library."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.codecs.kit import codec_for, run
from tests.models.test_pretrained import PYTHON

pytestmark = [pytest.mark.models, pytest.mark.timeout(900)]

MODEL = "input_ids INT64 -1 -> last_hidden_state FP32 -1 16"


def test_each_setting_gives_the_librarys_tokens_and_vectors(tmp_path):
    subprocess.run([PYTHON, Path(__file__).with_name("sentence_references.py"), tmp_path], check=True)
    folders, differing = sorted(tmp_path.iterdir()), []
    for folder in folders:
        theirs = json.loads((folder / "answers.json").read_text())
        states = {tuple(answer["ids"]): answer["tokens"] for answer in theirs}

        def network(input_ids, states=states):
            return np.float32([states.get(tuple(ids), np.ones((len(ids), 16))) for ids in input_ids.tolist()])

        for kind, table in {"vector": {}, "normalized": {"normalize": True}}.items():
            codec = codec_for(MODEL, task="embedding", tokenizer=str(folder), **table)
            for answer, ours in zip(theirs, run(codec, network, *({"text": a["text"]} for a in theirs)), strict=True):
                vector = np.frombuffer(ours["embedding"]["data"], np.float32)
                if len(vector) != len(answer[kind]) or not np.allclose(vector, answer[kind], atol=1e-6):
                    differing.append((folder.name, kind, answer["text"]))
    assert (len(folders), differing) == (10, [])
