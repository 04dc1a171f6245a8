"""Writes `docs/options.md` from the options' declarations.

python -m scripts.write_options
"""

import sys
from pathlib import Path

from jaxgen.jobs.config.job import JobConfig
from jaxgen.settings.foreign import OPTION_ALIASES, RUNTIME_OPTIONS, UNSUPPORTED
from jaxgen.settings.model import ModelOptions
from jaxgen.settings.options import GenerationConfig

PAGE = Path(__file__).parents[1] / "docs" / "options.md"


def _render_table(options: list[tuple[str, str, str]]) -> str:
    rows = (
        f"| `{name}` | {'required' if default == '…' else f'`{default}`'} | {help} |"
        for name, default, help in options
    )
    return "\n".join(["| option | default | meaning |", "|---|---|---|", *rows])


def _render_names(names) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def render_page() -> str:
    job = [option for option in JobConfig.reference() if option[0] not in ModelOptions.model_fields]
    renamed = "\n".join(f"| `{theirs}` | `{ours}` |" for theirs, ours in OPTION_ALIASES.items())
    return f"""# Options

<!-- Written by `python -m scripts.write_options`. -->

[Generation](generation.md) says how the rules work together, and which value wins.

## Model

Keywords of `jaxgen.load`, and top-level keys of a job.

{_render_table(ModelOptions.reference())}

## Job

{_render_table(job)}

## Generation

Keywords of `generate`, fields of `GenerationConfig`, and keys under `generation` in a job or a row.

{_render_table(GenerationConfig.reference())}

## The options of transformers

Every generation option of transformers either works, and is in the table above, or is refused by name.

| refused | options |
|---|---|
| Unless off, also in a checkpoint, because they would change the tokens | {_render_names(UNSUPPORTED)} |
| From you; in a checkpoint they only say how transformers runs | {_render_names(RUNTIME_OPTIONS)} |

## The names of other engines

These get an error that gives our name. An OpenAI batch file uses them as they are.

| theirs | ours |
|---|---|
{renamed}
"""


if __name__ == "__main__":
    (sys.stdout.write if "--print" in sys.argv else PAGE.write_text)(render_page())
