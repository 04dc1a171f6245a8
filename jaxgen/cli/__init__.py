"""The entry point of the `jaxgen` command. Importing it must stay fast."""

import signal

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach(__name__, submod_attrs={"commands": ["app"]})


def main() -> None:
    # Python's own handler would print a traceback for Ctrl-C during the imports. A running job replaces
    # the default action with a graceful shutdown, as it does for SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    from jaxgen.cli.commands import app
    from jaxgen.cli.terminal import escape_diagnostics, exit_on_error

    escape_diagnostics()
    with exit_on_error():
        app(print_error=False, exit_on_error=False, result_action="return_value")
