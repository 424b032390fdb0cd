"""The floor that Triton sets: full batches that are ready, and no Kafka."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from tritonclient.grpc import InferenceServerClient, InferInput
from tritonclient.utils import shared_memory

from benchmarks import engines
from benchmarks.rig import Model, unique
from benchmarks.trial import Bench, Figures
from benchmarks.workloads import require_close

CALLERS = 3


@dataclass(frozen=True)
class TritonAlone:
    """For a model of one FP32 input. Each caller writes its batch to shared memory once, and calls again and again."""

    model: Model
    seconds: float = 4

    def __call__(self, bench: Bench) -> Figures:
        bench.rig.load(self.model)
        end = time.monotonic() + self.seconds * bench.scale + 0.5
        with InferenceServerClient(bench.rig.triton) as client, ThreadPoolExecutor(CALLERS) as threads:
            rates = threads.map(lambda seed: self._keep_calling(client, seed, end), range(CALLERS))
            return {"rate": sum(rates)}

    def _keep_calling(self, client: InferenceServerClient, seed: int, end: float) -> float:
        ((name, (datatype, dims)),), region = self.model.inputs.items(), unique("floor")
        batch = np.random.default_rng(seed).random((self.model.max_batch, *dims), np.float32)
        ((output, expected),) = getattr(engines, self.model.engine)(batch).items()
        with ExitStack() as cleanup:
            memory = shared_memory.create_shared_memory_region(region, f"/{region}", batch.nbytes)
            cleanup.callback(shared_memory.destroy_shared_memory_region, memory)
            shared_memory.set_shared_memory_region(memory, [batch])
            client.register_system_shared_memory(region, f"/{region}", batch.nbytes)
            cleanup.callback(client.unregister_system_shared_memory, region)
            inputs = [InferInput(name, batch.shape, datatype).set_shared_memory(region, batch.nbytes)]
            times = []
            while len(times) < 2 or times[-1] < end:
                require_close(client.infer(self.model.name, inputs).as_numpy(output), expected)
                times.append(time.monotonic())
        return (len(times) - 1) * len(batch) / (times[-1] - times[0])
