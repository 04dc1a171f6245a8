import functools
import json

import pytest
import sentencepiece

import jaxgen
from tests.seeded import write_checkpoint
from tests.support import ONE_DEVICE, reference

CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% if think %}Hmm.{% endif %}{% endif %}"
)


@pytest.fixture(scope="session")
def tokenizer_directory(tmp_path_factory):
    """A Llama-style tokenizer of 320 pieces: SentencePiece with byte fallback."""
    directory = tmp_path_factory.mktemp("tokenizer")
    text = ["I would like a cup of tea", "the tea is in the green pot", "a line and then another line"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text * 10),
        model_prefix=directory / "tokenizer",
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": CHAT_TEMPLATE}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, tokenizer_directory):
    """Writes a tiny checkpoint of a family, with any changes to its config, and returns the directory."""

    def write_tiny_checkpoint(family="llama", generation_config=None, **changes):
        recorded = reference("families")[family]
        dropped = f".layers.{changes.get('num_hidden_layers')}."  # The recorded Llama has two.
        shapes = {name: shape for name, shape in recorded["shapes"].items() if dropped not in name}
        directory = write_checkpoint(tmp_path_factory.mktemp(family), recorded["config"] | changes, shapes)
        for file in ("tokenizer.model", "tokenizer_config.json"):
            (directory / file).write_bytes((tokenizer_directory / file).read_bytes())
        if generation_config is not None:
            (directory / "generation_config.json").write_text(json.dumps(generation_config))
        return directory

    return write_tiny_checkpoint


@pytest.fixture(scope="session")
def tiny_directory(checkpoint):
    return checkpoint()


@pytest.fixture(scope="session")
def tiny(tiny_directory):
    """Without speculation its small batches all share one program."""
    return jaxgen.load(tiny_directory, mesh=ONE_DEVICE, speculation=False)


@pytest.fixture(scope="session")
def real():
    """Loads a checkpoint from the hub in float32, once."""
    return functools.cache(lambda name: jaxgen.load(name, dtype="float32", mesh=ONE_DEVICE))
