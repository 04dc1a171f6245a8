import pytest

from jaxgen.checkpoints.stored_model import StoredModel
from jaxgen.planning.chips import CHIPS
from jaxgen.planning.roofline import EFFICIENCY, Roofline
from jaxgen.settings.model import ModelOptions
from tests.models.published import create_published_model
from tests.planning.large_models import write_large_model


def create_roofline(directory, **options):
    return Roofline(StoredModel(ModelOptions(model=directory, **options)).device_shapes, CHIPS["h100"], 1)


@pytest.mark.parametrize(
    ("options", "measured_step_ms", "measured_prefill_rate", "tolerance"),
    [({}, (6.5, 7.8, 13.1), 43_600, 0.1), ({"fp8_weights": True}, (4.5, 5.9, 10.8), 68_900, 0.35)],
)
def test_estimates_are_near_h100_measurements(
    tmp_path, tokenizer_directory, options, measured_step_ms, measured_prefill_rate, tolerance
):
    roofline = create_roofline(
        write_large_model(tmp_path / "model", "llama-8b", tokenizer_directory), **options
    )
    step_ms = [1000 * roofline.estimate_step_seconds(row_count, 384) for row_count in (8, 64, 256)]
    assert step_ms == pytest.approx(measured_step_ms, rel=tolerance)
    assert 384 / roofline.estimate_prefill_seconds(384) == pytest.approx(measured_prefill_rate, rel=tolerance)


def test_one_row_reads_only_its_active_experts(tmp_path, tokenizer_directory):
    roofline = create_roofline(write_large_model(tmp_path / "model", "qwen3-30b-a3b", tokenizer_directory))
    # The model has 30.5B parameters and 3.3B active ones, of which 0.3B are the embedding table.
    ratio = roofline.estimate_step_seconds(1, 0) / roofline.estimate_step_seconds(128, 0)
    assert ratio == pytest.approx(3.0 / 30.2, rel=0.05)


@pytest.mark.parametrize(
    ("name", "active_billions", "values_per_key"),
    [
        ("deepseek-v3", 37 - 0.9, 61 * 576),  # Without the embedding table.
        # Past the window only the 7 global layers grow, and the 4 that share a cache read it too.
        ("gemma-4-e2b", 2.3, 7 * 2 * 512),
    ],
)
def test_step_reads_the_active_weights_and_each_layers_cache(tmp_path, name, active_billions, values_per_key):
    chip = CHIPS["h100"]
    roofline = Roofline(create_published_model(tmp_path, name), chip, 1)
    values_per_second = EFFICIENCY * chip.gigabytes_per_second * 1e9 / 2
    empty, short, long = (values_per_second * roofline.estimate_step_seconds(1, n) for n in (0, 1000, 2000))
    assert empty / 1e9 == pytest.approx(active_billions, rel=0.03)
    assert (long - short) / 1000 == pytest.approx(values_per_key)
