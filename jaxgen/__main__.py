"""Runs the command as `python -m jaxgen`."""

from jaxgen.cli import main

if __name__ == "__main__":
    main()
