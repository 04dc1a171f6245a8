"""A job's options, and their parsing from YAML and from the command line."""
