import pytest

import jaxgen
from jaxgen.cli import app
from tests.support import create_stub_model, read_records, write_rows


@pytest.fixture
def job(tmp_path, tiny):
    """Runs a job on `rows` with the tiny model, and returns the records."""

    def run_job(rows, lm=tiny, **options):
        config = {
            "input": write_rows(tmp_path / "in.jsonl", rows),
            "output": tmp_path / "out.jsonl",
            "chat": False,
        }
        jaxgen.run(config | {"generation": {"max_new_tokens": 6}}, lm=lm, **options)
        return read_records(tmp_path / "out.jsonl")

    return run_job


@pytest.fixture
def run_command():
    """Runs the `jaxgen` command in this process."""
    return lambda *arguments: app(
        list(map(str, arguments)), result_action="return_value", exit_on_error=False
    )


@pytest.fixture
def echo():
    """A stub that compiles nothing. It repeats its prompt's tokens, and lists the rows that it ran."""
    lm = create_stub_model()

    def run(requests, *_):
        for request in requests:
            lm.indices.append(request.index)
            prompt = request.prompt.token_ids
            ids = prompt[: request.max_new_tokens]
            yield jaxgen.Completion(
                text=request.vocabulary.decode(ids),
                content=request.vocabulary.decode(ids),
                token_ids=ids,
                prompt_token_ids=prompt,
                finish_reason="eos" if ids == prompt else "length",
                index=request.index,
                sample=request.sample,
            )

    lm.run, lm.indices = run, []
    return lm
