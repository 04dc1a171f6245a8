import copy
import dataclasses

import pytest

import jaxgen
from jaxgen.text.vocabulary import Vocabulary
from tests.support import SMOL, create_request_builder


@pytest.fixture(scope="session")
def create_encoder():
    """Returns a function that gives a checkpoint's encoder another chat template and more added tokens."""

    def create(template, *, name=SMOL, special=(), added=()):
        encoder = create_request_builder(name).encoder
        tokenizer = (copy.deepcopy if special or added else copy.copy)(encoder.tokenizer)
        tokenizer.chat_template = template
        if not special and not added:
            return dataclasses.replace(encoder, tokenizer=tokenizer)
        tokenizer.add_tokens(list(special), special_tokens=True)
        tokenizer.add_tokens(list(added))
        vocabulary = Vocabulary.from_tokenizer(tokenizer)
        return dataclasses.replace(
            encoder, tokenizer=tokenizer, vocabulary=vocabulary, vocab_size=len(tokenizer)
        )

    return create


@pytest.fixture(scope="session")
def encode():
    def encode_prompt(encoder, prompt, **options):
        return encoder.encode(prompt, jaxgen.GenerationConfig(token_healing=False, **options)).token_ids

    return encode_prompt
