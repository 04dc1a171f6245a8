from . import transforms
from .api.language_model import LanguageModel
from .api.loading import from_model, load
from .api.streaming import Piece
from .cache.paged import Cache
from .cache.spec import ModelSpec
from .cache.tokens import Tokens
from .decode.pure import Generated, Inputs, generate
from .engine.completion import Completion
from .engine.scorer import Score
from .errors import JaxgenError
from .jobs.api import run
from .kernels.attend import attend, route
from .kernels.operands import Scoring
from .models.protocol import LinenModel, Model
from .settings.options import GenerationConfig
from .transforms.base import Finish, History, ModelTransform, Transform

__all__ = [
    "Cache",
    "Completion",
    "Finish",
    "Generated",
    "GenerationConfig",
    "History",
    "Inputs",
    "JaxgenError",
    "LanguageModel",
    "LinenModel",
    "Model",
    "ModelSpec",
    "ModelTransform",
    "Piece",
    "Score",
    "Scoring",
    "Tokens",
    "Transform",
    "attend",
    "from_model",
    "generate",
    "load",
    "route",
    "run",
    "transforms",
]
