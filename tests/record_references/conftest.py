collect_ignore_glob = ["*"]  # These modules import PyTorch, which the tests' environment lacks.
