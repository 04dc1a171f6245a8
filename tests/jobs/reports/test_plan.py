import re

import jax
import pytest

import jaxgen
from tests.planning.large_models import write_large_model
from tests.support import write_rows

# Billions of parameters, from the model cards.
PARAMETER_COUNTS = {
    "llama-8b": 8.03,
    "llama-70b": 70.6,
    "llama-405b": 405.9,
    "qwen3-32b": 32.8,
    "qwen3-30b-a3b": 30.5,
    "qwen3-235b-a22b": 235.1,
}


@pytest.fixture
def run_plan(tmp_path, run_command, capsys):
    """Returns what `jaxgen plan` prints."""

    def run(model, *arguments, rows=({"prompt": "tea"},)):
        input_path = write_rows(tmp_path / "in.jsonl", rows)
        run_command("plan", f"model={model}", f"input={input_path}", "output=-", "chat=true", *arguments)
        return capsys.readouterr().out

    platforms = jax.config.jax_platforms
    yield run
    jax.config.update("jax_platforms", platforms)


def find_number(pattern, text):
    return float(re.search(pattern.replace("#", r"([\d,.]+)"), text)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("model", "hardware"),
    [
        ("llama-8b", "l4"),
        ("llama-8b", "v5e-4"),
        ("qwen3-32b", "h100"),
        ("qwen3-32b", "v6e-4"),
        ("qwen3-30b-a3b", "v5e-8"),
        ("llama-70b", "v6e-8"),
        ("llama-70b", "v5e-16"),
        ("llama-70b", "v5e-256"),
        ("llama-70b", "tpu7x-8"),
        ("llama-405b", "v5e-256"),
        ("llama-405b", "16xh100"),
        ("qwen3-235b-a22b", "v6e-64"),
        ("qwen3-235b-a22b", "8xh100"),
    ],
)
def test_plan_places_large_model_in_bfloat16(tmp_path, tokenizer_directory, run_plan, model, hardware):
    report = run_plan(write_large_model(tmp_path / model, model, tokenizer_directory), "--hardware", hardware)
    weights, cache, working_space, total = (
        find_number(pattern, report)
        for pattern in ("# GiB of weights", "# GiB of KV", "# GiB of working", "space, of # GiB")
    )
    replica_bytes = weights * 2**30 * find_number("tensor #", report)
    assert replica_bytes == pytest.approx(2e9 * PARAMETER_COUNTS[model], rel=0.01)
    assert 0.95 * total < weights + cache + working_space < total
    assert find_number("longest row is # tokens", report) >= 32768
    assert find_number("up to # rows", report) >= 128
    assert ("because" in report) == (hardware == "l4")


def test_plan_shows_prompt_sharding_and_estimate(tmp_path, tokenizer_directory, run_plan):
    directory = write_large_model(tmp_path / "model", "qwen3-30b-a3b", tokenizer_directory)
    options = (
        "generation.max_new_tokens=5000",
        "generation.num_return_sequences=2",
        "generation.do_sample=true",
    )
    report = run_plan(directory, "hardware=v5e-8", *options, rows=[{"prompt": "tea"}, {"prompt": 3}] * 200)
    assert "[user]\\ntea</s>" in report
    assert "attention: 2 x 4 devices" in report and "experts: 8 x 1 devices" in report
    hours, minutes, seconds = map(int, re.search(r"(\d+):(\d+):(\d+) for the job", report).groups())
    rate = find_number("Estimate, not a measurement: # generated tokens/s", report)
    assert rate * (3600 * hours + 60 * minutes + seconds) == pytest.approx(400 * 2 * 5000, rel=0.06)


@pytest.mark.parametrize(("hardware", "is_emulated"), [("a100", True), ("h100", False)])
def test_plan_says_where_fp8_is_emulated(tiny_directory, run_plan, hardware, is_emulated):
    assert (
        "is emulated" in run_plan(tiny_directory, "fp8_weights=true", "--hardware", hardware)
    ) == is_emulated


def test_plan_compiles_the_jobs_programs_without_weights(checkpoint, run_plan):
    directory = checkpoint(num_hidden_layers=1)
    (directory / "model.safetensors").unlink()
    report = run_plan(directory, "mesh={data: 1, tensor: 2}", "speculation=false", "--compile")
    assert "\n  prefill, " in report and "Estimate" not in report
    decode = report.partition("\n  decode_chunk, ")[2]
    assert re.search(r"kernels: .*attention", decode) and "x all-reduce" in decode
    assert "copies or transposes of the KV cache: none" in decode and "Fallbacks to XLA: matmul" in decode
    assert find_number("memory per device: # GiB", decode) == pytest.approx(
        find_number("# GiB of KV", report), abs=0.02
    )


def test_plan_names_every_bad_row_and_shows_prompt_lengths(tiny_directory, run_plan):
    rows = [{"prompt_ids": [5] * length} for length in (10, 20, 30, 10)] * 30
    rows += [
        {"prompt_ids": [5] * 5000},
        {"text": "tea"},
        {"prompt_ids": [5] * 6000},
        {"prompt_ids": [5] * 127},
    ]
    report = run_plan(tiny_directory, "cache_tokens=128", "generation.max_new_tokens=2000", rows=rows)
    assert (
        "124 rows, of which 121 can run" in report and "min 10, median 20, p90 30, p99 30, max 127" in report
    )
    assert re.search(
        r"Line 121: The prompt has 5,000 tokens.*\n +Also: Line 123\n +Line 122: The row has no", report
    )
    assert "Rows that may end early: 121" in report and "Line 50 and 71 more" in report


def test_plan_fails_if_no_row_can_run_and_its_advice_works(tiny_directory, run_plan):
    rows = [{"prompt_ids": [5] * 5000}]
    with pytest.raises(jaxgen.JaxgenError, match=r"(?s)No row can run.*Line 1: .*set `truncate`"):
        run_plan(tiny_directory, rows=rows)
    assert "Rows that are truncated: 1" in run_plan(tiny_directory, "generation.truncate=left", rows=rows)
    with pytest.raises(jaxgen.JaxgenError, match=r"Shorten it\.$"):
        run_plan(tiny_directory, "task=score", "continuations=[tea]", rows=rows)


def test_plan_needs_no_input_or_output(tiny_directory, run_command, capsys):
    run_command("plan", f"model={tiny_directory}")
    report = capsys.readouterr().out
    assert "GiB of KV cache" in report and "Input" not in report
