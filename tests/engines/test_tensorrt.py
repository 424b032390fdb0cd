"""Builder options, progress and cancelling, on real TensorRT-RTX builds."""

import os
import re
import signal
import sys
import time

import pytest
import tensorrt_rtx as trt

from inferstream import engines
from inferstream.engines.builder_options import OPTIONS
from tests.docs import blocks
from tests.engines.kit import build, config_of, convolution, linear, refusal, run, save, sequence

RTX = "--rtx", "--max-batch", 8

RECIPE = """
[builder]
flags = { tf32 = false, SPARSE_WEIGHTS = true }
memory_pools = { workspace = "1GiB", tactic_dram = "512MiB" }
optimization_level = 1
tiling_optimization_level = "fast"
l2_limit_for_tiling = "1MiB"
tactic_sources = ["jit_convolutions"]
max_tactics = 7
avg_timing_iterations = 2
profile_stream = "per_thread"
max_aux_streams = 0
compute_capabilities = ["sm86", "sm89"]
runtime_platform = "same_as_build"
engine_capability = "standard"
default_device = "gpu"
layer_devices = { "prod*" = "gpu" }
preview_features = { runtime_activation_resize_10_10 = true }
profiling_verbosity = "detailed"
"""


@pytest.fixture
def builds(monkeypatch):
    """The network and configuration of each build, as TensorRT gets them."""
    seen, original = [], trt.Builder.build_serialized_network
    monkeypatch.setattr(trt.Builder, "build_serialized_network", lambda *a: seen.append(a[1:]) or original(*a))
    return seen


@pytest.fixture
def as_standard(monkeypatch):
    """Runs the code for standard TensorRT on TensorRT-RTX, whose API is nearly the same."""
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(trt, "__version__", "11.0.0")
    monkeypatch.setattr("inferstream.engines.nvidia.find_gpu", lambda: "a GPU")


def test_every_option_reaches_the_builder_and_flags_override_the_file(model, repository, recipe, builds):
    build(model, repository, *RTX, *recipe(RECIPE), "--optimization-level", 2, "--flag", "strict_nans")
    [(network, config)] = builds
    assert config.flags == 1 << int(trt.BuilderFlag.SPARSE_WEIGHTS) | 1 << int(trt.BuilderFlag.STRICT_NANS)
    pools = trt.MemoryPoolType.WORKSPACE, trt.MemoryPoolType.TACTIC_DRAM
    assert list(map(config.get_memory_pool_limit, pools)) == [2**30, 2**29]
    assert (config.builder_optimization_level, config.max_num_tactics, config.avg_timing_iterations) == (2, 7, 2)
    assert (config.tiling_optimization_level.name, config.l2_limit_for_tiling) == ("FAST", 2**20)
    assert config.get_tactic_sources() == 1 << int(trt.TacticSource.JIT_CONVOLUTIONS)
    assert (config.profile_stream, config.max_aux_streams, config.profiling_verbosity.name) == (2, 0, "DETAILED")
    assert [config.get_compute_capability(index).name for index in (0, 1)] == ["SM86", "SM89"]
    assert config.get_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10)
    layers = map(network.get_layer, range(network.num_layers))
    assert [layer.name for layer in layers if config.is_device_type_set(layer)] == ["product"]


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("optimisation_level = 1", "nearest known one is 'optimization_level'"),
        ("flags.fp16 = true", "unknown BuilderFlag 'fp16'"),
        ("flags.exclude_lean_runtime = true", "builder.flags: TensorRT-RTX"),
        ('memory_pools.tactic_dram = "3MiB"', "builder.memory_pools: TensorRT-RTX"),
        ('memory_pools.dla_local_dram = "1MiB"', "DLA settings do nothing"),
        ('tactic_sources = ["cudnn"]', "unknown TacticSource 'cudnn'"),
        ('runtime_platform = "windows_amd64"', "builder.runtime_platform: TensorRT-RTX"),
        ('hardware_compatibility = "ampere_plus"', "ignores this option"),
        ('timing_cache = "timings"', "ignores this option"),
        ('default_device = "dla"', "finds no DLA core"),
        ('layer_devices.produce = "gpu"', "nearest known one is 'product'"),
        ('l2_limit_for_tiling = "1MiB"', "does nothing without"),
        ("avg_timing_iterations = 0", ">= 1"),
        ("profile_stream = 12345", "profile_stream"),
        ('plugins = ["absent.so"]', "absent.so: No such file"),
        ('plugins_to_serialize = ["recipe.toml"]', "cannot load the plugin library"),
    ],
)
def test_an_option_that_would_do_nothing_is_an_error(model, repository, recipe, setting, complaint):
    assert complaint in refusal(model, repository, *RTX, *recipe(f"[builder]\n{setting}"))


def test_an_option_that_this_version_lacks_is_an_error(model, repository, recipe, monkeypatch):
    monkeypatch.delattr(trt.IBuilderConfig, "max_num_tactics")
    assert "lacks this option" in refusal(model, repository, *RTX, *recipe("builder.max_tactics = 3"))


def test_each_profile_is_built_and_offered_to_triton(model, repository, recipe, builds):
    text = """
    triton = { cuda_graphs = true, queue_delay = "2ms" }
    profiles = [{ shapes.x = "1:8:16", opt_batch = 2 }, { shapes.mask = "17:64" }]
    """
    build(sequence(model), repository, *RTX, *recipe(text))
    config = config_of(repository / "m")
    assert builds[0][1].num_optimization_profiles == 2
    assert (config.platform, config.instance_group[0].profile) == ("tensorrt_plan", ["0", "1"])
    assert [sample.inputs["x"].dims for sample in config.model_warmup] == [[8], [64]]
    assert (config.optimization.cuda.graphs, config.dynamic_batching.max_queue_delay_microseconds) == (True, 2000)


def test_types_are_those_of_the_parsed_network(model, repository):
    build(save(model, "(double[n,4] x) => (double[n,4] y) { y = Neg(x) }"), repository, *RTX)
    assert "TYPE_FP64" not in (repository / "m/config.pbtxt").read_text()


def test_fp16_gives_half_precision_layers_behind_the_same_tensors(model, repository, builds):
    build(model, repository, *RTX, "--fp16")
    [(network, _)] = builds
    [product] = [layer for layer in map(network.get_layer, range(network.num_layers)) if layer.name == "product"]
    assert product.get_output(0).dtype == trt.float16
    assert network.get_input(0).dtype == network.get_output(0).dtype == trt.float32


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("as_standard")
def test_the_timing_cache_is_saved_but_never_over_another_file(model, repository, tmp_path, builds):
    """Reading a cache takes a GPU, so that is left to the GPU tests, whose builds share one."""
    cache = tmp_path / "new/timings"
    build(model, repository, "--max-batch", 8, "--timing-cache", cache)
    assert cache.read_bytes() == bytes(builds[0][1].get_timing_cache().serialize())
    assert build(model, repository, "--max-batch", 8)["version"] == 1, "a cache is no reason to build again"
    cache.write_text("my notes" * 100)
    line = refusal(linear(model, 3), repository, "--max-batch", 8, "--timing-cache", cache)
    assert "cannot use the timing cache" in line
    assert cache.read_text() == "my notes" * 100


@pytest.mark.usefixtures("as_standard")
def test_standard_tensorrt_says_that_it_needs_a_gpu(model, repository, monkeypatch):
    monkeypatch.setattr("inferstream.engines.nvidia.find_gpu", lambda: None)
    assert "no NVIDIA GPU" in refusal(model, repository, "--max-batch", 8)


class Interrupter(engines.Watcher):
    """Presses Ctrl-C at TensorRT's step number `at`."""

    def __init__(self, at=None):
        self.at, self.steps = at, 0

    def advance(self, phase, done):
        self.steps += 1
        if self.steps == self.at:
            os.kill(os.getpid(), signal.SIGINT)
            deadline = time.monotonic() + 10
            while not self.cancelled and time.monotonic() < deadline:
                time.sleep(0.001)


def test_ctrl_c_stops_tensorrt_and_leaves_nothing(model, repository, capfd):
    cut, whole, recipe = Interrupter(at=2), Interrupter(), engines.Recipe(max_batch=8)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    try:
        with pytest.raises(KeyboardInterrupt):
            engines.build(model, repository, recipe, target="rtx", watcher=cut)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not repository.exists()
    assert capfd.readouterr().err == ""
    assert engines.build(model, repository, recipe, target="rtx", watcher=whole).version == 1
    assert cut.steps < whole.steps


def test_the_table_covers_the_builder_config():
    named = " ".join(option.members for option in OPTIONS.values()).lower() + " flags maxnumtactics"
    members = {name.removeprefix("set_").removeprefix("get_") for name in dir(trt.IBuilderConfig) if name[0] != "_"}
    aliases = {"plugins_to_serialize": "plugintoserialize", "num_compute_capabilities": "nbcomputecapabilities"}
    left = {name for name in members if aliases.get(name, name.lower().replace("_", "")) not in named}
    in_code = {"add_optimization_profile", "num_optimization_profiles", "progress_monitor"}
    assert left - in_code <= {"build_route", "all_build_routes"}


def test_nobody_is_told_to_load_a_plan_of_rtx(model, repository):
    notes = run("engine", "build", model, "--repository", repository, *RTX).stderr
    assert "not known to load" in notes
    assert "models load" not in notes


@pytest.mark.usefixtures("as_standard")
def test_the_examples_in_the_manual_build(tmp_path, monkeypatch, recipe, capsys):
    monkeypatch.chdir(tmp_path)
    convolution(tmp_path / "yolo.onnx")
    convolution(tmp_path / "resnet.onnx", "n,3,8,8")
    save(tmp_path / "minilm.onnx", "(int64[n,length] input_ids) => (float[n,length] y) { y = Cast<to=1>(input_ids) }")
    shell = "".join(blocks("engines.md", "console") + blocks("engines.md", "sh"))
    for line in re.findall("inferstream (engine build .*)", shell):
        assert run(*line.split()).exit_code == 0, line
    assert {folder.name for folder in (tmp_path / "models").iterdir()} == {"resnet", "yolo", "minilm"}
    exec(*blocks("engines.md", "python"), {})
    assert capsys.readouterr().out.startswith("2 [models.minilm]")
    build("minilm.onnx", tmp_path / "other", *recipe(*blocks("engines.md", "toml")))
    assert config_of(tmp_path / "other/minilm").instance_group[0].profile == ["0", "1"]
