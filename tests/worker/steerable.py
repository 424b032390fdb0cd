"""A model that tests can stall, sicken or crash."""

import uuid

from tests.harness import load_model, write_model

SIGNATURE = {"x": ("INT32", [1])}, {"y": ("INT32", [1])}
# Doubles a number. Files in its folder make it misbehave.
STEERABLE = """
x = inputs["x"]
with open(folder + "/calls", "a") as log:
    print(*x.ravel(), file=log)
while os.path.exists(folder + "/stall") or (os.path.exists(folder + "/stall-7") and (x == 7).any()):
    time.sleep(0.01)
if (x == -1).any():
    os.kill(os.getppid(), 9)
if (x == -2).any():
    open(folder + "/sick", "w").close()
if os.path.exists(folder + "/sick") or (x == -3).any():
    raise RuntimeError("CUDA error")
if os.path.exists(folder + "/busy"):
    return pb.TritonError("try later", pb.TritonError.UNAVAILABLE)
return {"y": x * 2}
"""


class Steerable:
    def __init__(self, triton, name=None, **options):
        self.name = name or f"m{uuid.uuid4().hex[:8]}"
        self.folder = write_model(triton.repository, self.name, *SIGNATURE, STEERABLE, **options)
        if triton.running:
            load_model(triton, self.name)

    def set(self, state):
        (self.folder / state).touch()

    def clear(self, *states):
        for state in states:
            (self.folder / state).unlink(missing_ok=True)

    def calls(self):
        log = self.folder / "calls"
        return [line.split() for line in log.read_text().splitlines()] if log.exists() else []

    def request(self, number, **fields):
        return {"model": self.name, "id": number, "input": {"x": [number]}, **fields}


def results(replies):
    """The ids of the replies, sorted, after checking that each has the right result."""
    for reply in replies:
        assert reply["status"] == "ok", reply.body
        assert int.from_bytes(reply["output"]["y"]["data"], "little", signed=True) == 2 * reply["id"]
    return sorted(reply["id"] for reply in replies)
