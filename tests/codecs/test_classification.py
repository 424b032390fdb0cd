import numpy as np
import pytest
from scipy.special import expit, softmax

from inferstream.errors import SetupError
from tests.codecs.kit import blank, codec_for, encoded, run

MODEL = "x UINT8 4 4 3 -> y FP32 {}"


def classify(scores, params=None, **table):
    scores = np.float32(scores)
    codec = codec_for(MODEL.format(scores.shape[1]), task="classification", **table)
    return run(codec, lambda x: scores, *(encoded(blank(4, 4), p) for p in params or [None] * len(scores)))


@pytest.mark.parametrize("counts", [(1, 5, 3), (2, 20, 99)])
def test_each_request_gets_its_own_top_k_as_probabilities(counts):
    logits = np.random.default_rng(0).integers(-3, 4, (3, 30))  # with many ties
    for row, count, answer in zip(logits, counts, classify(logits, [{"top_k": k} for k in counts]), strict=True):
        best = sorted(range(30), key=lambda index: -row[index])[:count]
        assert [entry["category"] for entry in answer["top"]] == list(map(str, best))
        assert [entry["score"] for entry in answer["top"]] == pytest.approx(softmax(row)[best], rel=1e-5)
        assert answer["top"][0] == {"category": answer["category"], "score": answer["score"]}


def test_probabilities_pass_as_they_are_and_nan_fails_alone():
    done, logits, nan, masked = classify([[0.1, 0.9], [0.1, 0.8], [np.nan, 1], [-np.inf, 1]], params=[{"top_k": 2}] * 4)
    assert done["score"] == pytest.approx(0.9)
    assert logits["score"] == pytest.approx(expit(0.7))
    assert nan.code == "invalid_output"
    assert masked["top"] == [{"category": "1", "score": 1}, {"category": "0", "score": 0}]


def test_a_multi_label_model_gets_a_sigmoid(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"id2label": {"1": "b", "0": "a"}, "problem_type": "multi_label_classification"}'
    )
    (answer,) = classify([[1, 2]], labels=str(tmp_path))
    assert (answer["category"], answer["score"]) == ("b", pytest.approx(expit(2)))


@pytest.mark.parametrize(("params", "cause"), [({"top_k": 0}, "top_k"), ({"topk": 1}, "'top_k'"), ([1], "params")])
def test_parameters_are_checked(params, cause):
    assert cause in classify([[0, 1]], [params])[0].message


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", "cat\ntabby, or: tom\ncafé"),
        ("labels.txt", "\ufeffcat \r\n\r\ntabby, or: tom\r\ncafé\r\n\r\n"),
        ("coco.names", "cat\rtabby, or: tom\rcafé\r"),
        ("labels.JSON", '["cat", "tabby, or: tom", "café"]'),
        ("labels.json", '{"2": "café", "0": "cat", "1": "tabby, or: tom"}'),
        ("data.yaml", "nc: 3\nnames:\n  0: cat\n  1: 'tabby, or: tom'\n  2: café\n"),
    ],
)
def test_labels_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    (answer,) = classify([[3, 2, 1]], [{"top_k": 3}], labels=str(tmp_path / name))
    assert [entry["category"] for entry in answer["top"]] == ["cat", "tabby, or: tom", "café"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("labels.txt", b"Animals\ncat\ndog\n", "3, from 'Animals' to 'dog', but the model has 2"),
        ("labels.txt", "cat\ndog".encode("utf-16"), "UTF-8"),
        ("labels.txt", b"\n", "there are none"),
        ("labels.json", b'{"1": "cat", "2": "dog"}', "from 0"),
        ("labels.json", b"[", "cannot read"),
        ("data.yaml", b"names:\n  0: cat\n  1:\n", "class 1 has no name"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=f"^labels: .*{cause}"):
        classify([[0, 1]], labels=str(tmp_path / name))


@pytest.mark.parametrize("layout", ["names: [{}]", "names: {{0: {}, 1: {}, 2: {}}}"])
@pytest.mark.parametrize("names", [["007", "010", "011"], ["no", "null", "1.10"], ["12:30", "1_000", "2027-01-31"]])
def test_names_in_yaml_are_text_as_written(tmp_path, layout, names):
    (tmp_path / "data.yaml").write_text(layout.format(*names) if "0:" in layout else layout.format(", ".join(names)))
    (answer,) = classify([[3, 2, 1]], [{"top_k": 3}], labels=str(tmp_path / "data.yaml"))
    assert [entry["category"] for entry in answer["top"]] == names


def test_one_score_gets_no_softmax():
    with pytest.raises(SetupError, match=r"^activation: .*always 1"):
        classify([[0.3]], activation="softmax")
    with pytest.raises(SetupError, match=r"^activation: ") as raised:
        classify([[0.3]])
    assert '"softmax"' not in str(raised.value)
    for table in {}, {"activation": "softmax"}:
        codec = codec_for(MODEL.format(-1), task="classification", **table)
        assert run(codec, lambda x: np.float32([[0.3]]), blank(4, 4))[0].code == "invalid_output"
