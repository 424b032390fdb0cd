"""A setting that would do nothing, or not what it says, is an error."""

import pytest

from tests.engines.kit import build, config_of, refusal, save, sequence

SHORT = '{ shapes.x = "1:8:16" }'


@pytest.mark.parametrize(
    ("arguments", "text", "complaint"),
    [
        ("--cpu --max-batch 8", "triton.cuda_graphs = true", "triton.cuda_graphs does nothing"),
        ("--cpu --max-batch 8 --workspace 1GiB", "", "builder.memory_pools does nothing"),
        ("--cpu --max-batch 8 --flag tf32", "", "builder.flags does nothing"),
        ("--cpu --max-batch 8", "profiles = [{ opt_batch = 2 }]", "opt_batch does nothing"),
        ("--cpu --max-batch 1", 'triton.queue_delay = "2ms"', "triton.queue_delay does nothing"),
        ("--rtx --shape x=1x4", 'triton.queue_delay = "2ms"', "triton.queue_delay does nothing"),
        ("--cpu --max-batch 1 --verify", "", "verify does nothing"),
        ("--cpu --shape x=1x4 --no-verify", "", "verify does nothing"),
        ("--cpu --shape x=1x4", "verify = true", "verify does nothing"),
        ("--max-batch 8", "builder.timing_cache_ignore_mismatch = true", "timing_cache_ignore_mismatch does nothing"),
        ("--max-batch 8 --flag editable_timing_cache", "", "editable_timing_cache does nothing"),
        ("--rtx --max-batch 8 --flag gpu_fallback", "", "gpu_fallback does nothing"),
    ],
)
def test_a_setting_without_effect(model, repository, recipe, arguments, text, complaint):
    assert complaint in refusal(model, repository, *arguments.split(), *recipe(text))


def test_a_flag_may_supply_what_the_recipe_needs(model, repository, recipe):
    build(model, repository, "--cpu", "--max-batch", 8, *recipe('verify = true\ntriton.queue_delay = "2ms"'))


def test_one_channel_has_no_order(model, repository, recipe):
    save(model, "(float[1,1,8,8] x) => (float[1,1,8,8] y) { y = Neg(x) }")
    assert "bgr does nothing" in refusal(model, repository, "--cpu", *recipe("image_input.bgr = true"))


@pytest.mark.parametrize("other", [SHORT, '{ shapes.x = "16:64" }', '{ shapes.x = "1:64", opt_batch = 2 }'])
def test_profiles_between_which_triton_cannot_choose(model, repository, recipe, other):
    line = refusal(sequence(model), repository, "--rtx", "--max-batch", 8, *recipe(f"profiles = [{SHORT}, {other}]"))
    assert "profiles 0 and 1 overlap" in line


@pytest.mark.parametrize("other", ['{ shapes.x = "17:64" }', '{ shapes.x = "1:8:16", opt_batch = 1 }'])
def test_profiles_that_differ_in_range_or_only_in_their_batch(model, repository, recipe, other):
    build(sequence(model), repository, "--rtx", "--max-batch", 8, *recipe(f"profiles = [{SHORT}, {other}]"))


def test_cuda_graphs_cover_the_small_batches(model, repository, recipe):
    def sizes(max_batch, is_on):
        arguments = "--rtx", "--max-batch", max_batch, "--keep", 1
        build(model, repository, *arguments, *recipe(f"triton.cuda_graphs = {is_on}"))
        cuda = config_of(repository / "m").optimization.cuda
        return cuda.graphs, [spec.batch_size for spec in cuda.graph_spec]

    assert sizes(64, "true") == (True, [*range(1, 17), 64])
    assert sizes(3, "true") == (True, [1, 2, 3])
    assert sizes(3, "false") == (False, [])
    config = repository / "m/config.pbtxt"
    own = 'graph_spec { batch_size: 2 input { key: "x" value { dim: 4 } } }'
    config.write_text(config.read_text().replace("cuda {", f"cuda {{ {own}"))
    assert sizes(3, "true") == (True, [2]), "shapes that were chosen by hand stay"
