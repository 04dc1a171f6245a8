"""The command's entry point: signals, and what reaches the terminal."""

import signal
import subprocess
import sys

import pytest

import jaxgen

CONTROL_SEQUENCES = "\x1b[2J\x9b1m"


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("module", ["cyclopts", "pydantic", "jax"])
def test_ctrl_c_during_imports_prints_no_traceback(module):
    result = run_python(
        "-c",
        "import signal, sys\n"
        f"sys.addaudithook(lambda event, args: event == 'import' and args[0] == {module!r}"
        " and signal.raise_signal(signal.SIGINT))\n"
        "from jaxgen.cli import main; main()",
        *("generate", "model", "prompt"),
    )
    assert (result.returncode, result.stderr) == (-signal.SIGINT, "")


def test_every_public_name_resolves():
    assert {"load", "run", "transforms", "JaxgenError"} <= set(jaxgen.__all__) <= set(dir(jaxgen))
    assert [getattr(jaxgen, name).__name__.rpartition(".")[2] for name in jaxgen.__all__] == jaxgen.__all__


@pytest.mark.parametrize(
    "arguments",
    [[CONTROL_SEQUENCES], ["status", "a", f"--{CONTROL_SEQUENCES}"], ["run", f"{CONTROL_SEQUENCES}=1"]],
    ids=["unknown command", "unknown flag", "unknown option"],
)
def test_argument_errors_escape_control_characters(arguments):
    result = run_python("-m", "jaxgen", *arguments)
    assert (
        result.returncode == 1 and result.stderr.startswith("Error: ") and r"\x1b[2J\x9b1m" in result.stderr
    )
    assert set(result.stderr).isdisjoint("\x1b\x9b")


def test_warnings_logs_and_tracebacks_escape_control_characters():
    result = run_python(
        "-c",
        "import logging, sys, warnings\n"
        "from jaxgen.cli.terminal import escape_diagnostics; escape_diagnostics()\n"
        "warnings.warn(sys.argv[1]); logging.getLogger('a.library').error('%s', sys.argv[1])\n"
        "raise RuntimeError(sys.argv[1])",
        CONTROL_SEQUENCES,
    )
    assert result.stderr.count(r"\x1b[2J\x9b1m") == 3
