"""One file a rule. Each is a pytree of pure functions that run inside the decode step."""

from jaxgen.transforms.contrastive import ContrastiveDecoding
from jaxgen.transforms.grammar import Grammar
from jaxgen.transforms.guidance import Guidance
from jaxgen.transforms.healing import Healing
from jaxgen.transforms.length import EndOfSequence, ForcedTokens, MaxLength, MinLength, PromptChoice
from jaxgen.transforms.penalties import CountPenalty, InputPenalty, RepetitionPenalty
from jaxgen.transforms.sampling import Greedy, Sampler
from jaxgen.transforms.sequences import BannedTokens, NoRepeatNgram, SequenceBias
from jaxgen.transforms.stops import StopStrings

__all__ = [
    "BannedTokens",
    "ContrastiveDecoding",
    "CountPenalty",
    "EndOfSequence",
    "ForcedTokens",
    "Grammar",
    "Greedy",
    "Guidance",
    "Healing",
    "InputPenalty",
    "MaxLength",
    "MinLength",
    "NoRepeatNgram",
    "PromptChoice",
    "RepetitionPenalty",
    "Sampler",
    "SequenceBias",
    "StopStrings",
]
