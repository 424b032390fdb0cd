"""Triton models with the exact signatures of real ones, as arguments of `load_model`.

An ensemble here finds one object for each 10 pixels of a picture's width, and pads its outputs as the real ones do.
"""

FILES = {"input": ("BYTES", [1])}
PADDING = """
counts = [int.from_bytes(file[16:20], "big") // 10 for file in inputs["input"][:, 0]]  # from the PNG header

def pad(value, padding, dtype=np.float32):
    if not max(counts):
        return np.empty((len(counts), 0), dtype)
    return np.array([[value] * count + [padding] * (max(counts) - count) for count in counts], dtype)

"""


def ensemble(outputs, result):
    return FILES, outputs, f"{PADDING}return {result}"


ENSEMBLES = {
    "detection": ensemble(
        {"output_bboxes": ("FP32", [-1, 5]), "output_labels": ("BYTES", [-1])},
        'dict(output_bboxes=pad([1, 2, 4, 8, 0.5], [-1] * 5), output_labels=pad("0", "0", object))',
    ),
    "keypoint": ensemble(
        {"kpoints": ("FP32", [-1, 17, 3]), "boxes": ("FP32", [-1, 4]), "scores": ("FP32", [-1])},
        "dict(kpoints=pad([[-1] * 3] + [[2, 3, 1]] * 16, [[-1] * 3] * 17), boxes=pad([1, 2, 3, 6], [-1] * 4), "
        "scores=pad(0.5, 0))",
    ),
    "ocr": ensemble(
        {"box": ("FP32", [-1, 4]), "text": ("BYTES", [-1])},
        'dict(box=pad([1, 2, 3, 6], [-1] * 4), text=pad("é".encode(), b"", object))',
    ),
    "instance_segmentation": ensemble(
        {"a": ("BYTES", [-1]), "b": ("INT32", [-1, 4]), "c": ("BYTES", [-1]), "d": ("FP32", [-1])},
        'dict(a=pad("0,18", "", object), b=pad([1, 2, 3, 6], [0] * 4, np.int32), c=pad("dog", "", object), '
        "d=pad(0.5, 0))",
    ),
    "semantic_segmentation": ensemble(
        {"rles": ("BYTES", [-1]), "categories": ("BYTES", [-1])},
        'dict(rles=pad("2,3,1", "", object), categories=pad("sky", "", object))',
    ),
}

CLASSIFIER = (
    FILES,
    {"output": ("FP32", [3], 'label_filename: "labels.txt"')},
    'return {"output": np.tile(np.float32([1, 3, 2]), (len(inputs["input"]), 1))}',
)

# Exported with a fixed batch of 1. It reports the bright part of its input, and a weaker duplicate.
YOLO_SEGMENTER = (
    {"images": ("FP32", [1, 3, 640, 640])},
    {"output0": ("FP32", [1, 116, 8400]), "output1": ("FP32", [1, 32, 160, 160])},
    """
    bright = inputs["images"][0, 0] > 0.75
    ys, xs = np.nonzero(bright)
    table, prototypes = np.zeros((1, 116, 8400), np.float32), np.zeros((1, 32, 160, 160), np.float32)
    width, height = xs.ptp() + 1, ys.ptp() + 1
    table[0, :4, 7] = table[0, :4, 900] = xs.min() + width / 2, ys.min() + height / 2, width, height
    table[0, 4 + 15, [7, 900]], table[0, 84 + 3] = (0.5, 0.75), 1
    prototypes[0, 3] = bright.reshape(160, 4, 160, 4).mean((1, 3)) - 0.5
    return {"output0": table, "output1": prototypes}
    """,
)


def engine(side, outputs, *statements):
    """A bare engine whose outputs are zero but for what `statements` set."""
    zeros = [
        f'{name} = np.zeros((len(inputs["images"]), *{dims}), "{datatype.replace("FP", "float").lower()}")'
        for name, (datatype, dims) in outputs.items()
    ]
    result = f"return dict({', '.join(f'{name}={name}' for name in outputs)})"
    return {"images": ("FP16", [3, side, side])}, outputs, "\n".join([*zeros, *statements, result])


# Each finds the same box, in class 2 where there are classes.
YOLO_V5 = engine(640, {"output0": ("FP16", [25200, 85])}, "output0[:, 9, [0, 1, 2, 3, 4, 7]] = 20, 200, 20, 40, 1, 0.5")
YOLO_POSE = engine(640, {"output0": ("FP32", [56, 8400])}, "output0[:, :8, 9] = 20, 200, 20, 40, 0.5, 12, 190, 1")
EFFICIENT_NMS = engine(
    640,
    {
        "num_dets": ("INT32", [1]),
        "det_boxes": ("FP32", [100, 4]),
        "det_scores": ("FP32", [100]),
        "det_classes": ("INT32", [100]),
    },
    "num_dets[:], det_boxes[:], det_scores[:], det_classes[:] = 1, [10, 180, 30, 220], 0.5, 2",
)
SEGFORMER = engine(512, {"logits": ("FP32", [150, 128, 128])}, "logits[:, 2, :64] = logits[:, 9, 64:] = 1")

# These answer with what they were given.
ECHO = """
import json
text = json.dumps({{name: tensor.tolist() for name, tensor in inputs.items()}}, default=bytes.decode)
return {{"{}": np.array([[text]], object)}}
"""
OPTIONAL = "optional: true"
FASTER_TRANSFORMER = (
    {
        "query": ("BYTES", [-1]),
        "len": ("UINT32", [-1]),
        "bad": ("BYTES", [-1]),
        "stop": ("BYTES", [-1]),
        "runtime_top_k": ("UINT32", [1], OPTIONAL),
        "random_seed": ("UINT64", [1], OPTIONAL),
    },
    {"text": ("BYTES", [-1])},
    ECHO.format("text"),
)
TENSORRT_LLM = (
    {
        "text_input": ("BYTES", [1]),
        "decoder_text_input": ("BYTES", [1], OPTIONAL),
        "max_tokens": ("INT32", [1]),
        "bad_words": ("BYTES", [-1], OPTIONAL),
        "stop_words": ("BYTES", [-1], OPTIONAL),
        "exclude_input_in_output": ("BOOL", [1], OPTIONAL),
        "end_id": ("INT32", [1], OPTIONAL),
        "top_k": ("INT32", [1], OPTIONAL),
        "temperature": ("FP32", [1], OPTIONAL),
        "seed": ("UINT64", [1], OPTIONAL),
        "stream": ("BOOL", [1], OPTIONAL),
    },
    {"text_output": ("BYTES", [-1])},
    ECHO.format("text_output"),
)

VLLM_TENSORS = (
    {
        "text_input": ("BYTES", [1]),
        "image": ("BYTES", [-1], OPTIONAL),
        "stream": ("BOOL", [1], OPTIONAL),
        "sampling_parameters": ("BYTES", [1], OPTIONAL),
        "exclude_input_in_output": ("BOOL", [1], OPTIONAL),
    },
    {"text_output": ("BYTES", [-1]), "finish_reason": ("BYTES", [-1])},
)
# It repeats its prompt a byte at a time, or tells its parameters. The prompt "wait" lasts until a file appears.
VLLM = (
    *VLLM_TENSORS,
    """
    import os, threading, time
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def initialize(self, args):
            self.signal = os.path.join(args["model_repository"], "go")

        def execute(self, requests):
            for request in requests:
                inputs = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
                threading.Thread(target=self.answer, args=[inputs, request.get_response_sender()]).start()

        def answer(self, inputs, sender):
            text = inputs["sampling_parameters"] if inputs["text_input"] == b"tell" else inputs["text_input"]
            while text == b"wait" and not os.path.exists(self.signal):
                time.sleep(0.01)
            for piece in [bytes([byte]) for byte in text] if inputs["stream"] else [text]:
                sender.send(pb.InferenceResponse([pb.Tensor("text_output", np.array([piece], object))]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """,
)
# It repeats its prompt, and each response holds all the words so far.
_REPEATER = """
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                sender = request.get_response_sender()
                words = pb.get_input_tensor_by_name(request, "text_input").as_numpy()[0].split()
                for end in range(len(words)):
                    text = np.array([b" ".join(words[: end + 1])], object)
                    sender.send(pb.InferenceResponse([pb.Tensor("text_output", text)]))
                sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
    """
LLM_API = (
    {
        "text_input": ("BYTES", [-1]),
        "streaming": ("BOOL", [1], OPTIONAL),
        "sampling_param_max_tokens": ("INT32", [1], OPTIONAL),
    },
    {"text_output": ("BYTES", [-1])},
    _REPEATER,
)
TENSORRT_LLM_BLS = *TENSORRT_LLM[:2], _REPEATER
ACCUMULATING = 'parameters { key: "accumulate_tokens" value { string_value: "True" } }'
DECOUPLED = "model_transaction_policy { decoupled: true }"

DIFFUSION = (
    {
        "PROMPT": ("BYTES", [1]),
        "NEGATIVE_PROMPT": ("BYTES", [1]),
        "SAMPLES": ("INT32", [1]),
        "SCHEDULER": ("BYTES", [1]),
        "STEPS": ("INT32", [1]),
        "GUIDANCE_SCALE": ("FP32", [1]),
        "SEED": ("INT64", [1]),
    },
    {"IMAGES": ("FP32", [-1, -1, -1, -1])},
    """
    colour = np.float32([inputs["STEPS"][0] / 255, inputs["GUIDANCE_SCALE"][0] / 255, inputs["SEED"][0]])
    return {"IMAGES": np.tile(colour, (inputs["SAMPLES"][0], 16, 24, 1))}
    """,
)

AUTOENCODER = {"x": ("FP32", [4])}, {"y": ("FP32", [4])}, 'return {"y": inputs["x"].clip(0, 0.4)}'

TOKEN_VECTORS = (
    {"input_ids": ("INT64", [-1]), "attention_mask": ("INT64", [-1])},
    {"last_hidden_state": ("FP32", [-1, 384])},
    'return {"last_hidden_state": np.float32(inputs["input_ids"])[..., None].repeat(384, 2)}',
)
