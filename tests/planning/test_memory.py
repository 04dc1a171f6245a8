import re

import pytest

from jaxgen import JaxgenError
from jaxgen.api.model_plan import ModelPlan
from jaxgen.planning.hardware import Hardware
from jaxgen.planning.memory import MemoryPlan
from jaxgen.settings.model import ModelOptions
from tests.planning.large_models import write_large_model


@pytest.fixture
def plan_llama_8b(tmp_path, tokenizer_directory):
    directory = write_large_model(tmp_path / "model", "llama-8b", tokenizer_directory)
    return lambda name, **options: (
        ModelPlan(ModelOptions(model=directory, **options), Hardware.from_name(name)).plan
    )


@pytest.mark.parametrize(
    ("hardware_name", "options", "remedies"),
    [
        ("v5e-4", {"mesh": {"tensor": 1}}, {"mesh": {"tensor": 2}, "int8_weights": True}),
        ("l4", {"dtype": "float32"}, {"dtype": "bfloat16", "int8_weights": True}),
        ("v5e-1", {}, {"int8_weights": True}),
    ],
)
def test_each_advised_option_makes_the_model_fit(plan_llama_8b, hardware_name, options, remedies):
    with pytest.raises(JaxgenError, match="does not fit") as error:
        plan_llama_8b(hardware_name, **options)
    assert re.findall(r"set `(\w+)`", str(error.value)) == list(remedies)
    for name, value in remedies.items():
        assert plan_llama_8b(hardware_name, **options | {name: value}).max_batch_size >= 1


def test_no_option_is_advised_if_none_suffices(tmp_path, tokenizer_directory):
    directory = write_large_model(tmp_path / "model", "qwen3-32b", tokenizer_directory)
    with pytest.raises(JaxgenError, match=r"To run it, use hardware with more memory \(.* 61\.0 GiB"):
        ModelPlan(ModelOptions(model=directory), Hardware.from_name("l4"))


def test_advised_batch_size_is_the_largest_that_fits(plan_llama_8b):
    with pytest.raises(JaxgenError, match="`batch_size` of 9,000 does not fit") as error:
        plan_llama_8b("l4", batch_size=9000)
    limit = int(re.search(r"at most ([\d,]+)", str(error.value))[1].replace(",", ""))
    assert plan_llama_8b("l4", batch_size=limit).max_batch_size == limit
    with pytest.raises(JaxgenError, match="does not fit"):
        plan_llama_8b("l4", batch_size=limit + 1)


def test_h100_runs_over_a_thousand_rows_with_room_for_their_logits(plan_llama_8b):
    plan = plan_llama_8b("h100")
    assert plan.max_batch_size > 1000 and plan.working_bytes > 3 * plan.max_batch_size * 128256 * 4


@pytest.mark.parametrize(
    ("free_bytes", "expected"), [(float("inf"), 64), (7400, 64), (7000, 32), (900, 4), (0, 1)]
)
def test_cache_shrinks_to_leave_working_space(free_bytes, expected):
    sizes = {"max_batch_size": 8, "row_pages": 63, "page_size": 64, "context_length": 128}
    plan = MemoryPlan(page_count=64, page_bytes=100, working_bytes=1000, **sizes)
    assert plan.count_allocatable_pages(free_bytes) == expected
