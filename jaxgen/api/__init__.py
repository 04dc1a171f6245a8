"""The Python interface: `load`, `LanguageModel`, streaming and `prepare`."""
