"""A model before its weights are read. All that can be checked without them is checked here."""

import functools
import logging
from typing import Any

import jax
from jax.sharding import AbstractMesh

from jaxgen.api.language_model import LanguageModel
from jaxgen.cache.spec import UNLIMITED, ModelSpec
from jaxgen.checkpoints.checkpoint import Checkpoint
from jaxgen.checkpoints.saving import save_checkpoint
from jaxgen.checkpoints.stored_model import StoredModel
from jaxgen.decode.speculation import Drafted
from jaxgen.engine.programs import enable_persistent_cache
from jaxgen.engine.requests import RequestBuilder
from jaxgen.errors import JaxgenError
from jaxgen.kernels.selection import KernelChoice
from jaxgen.kernels.verification import verify_kernels
from jaxgen.models.protocol import Model
from jaxgen.models.transformer import Transformer
from jaxgen.planning.hardware import Hardware
from jaxgen.planning.kernels import choose_model_kernels
from jaxgen.planning.memory import MemoryPlan
from jaxgen.planning.mesh import Layout
from jaxgen.settings.defaults import CheckpointDefaults
from jaxgen.settings.model import ModelOptions
from jaxgen.text.chat_template import set_chat_template
from jaxgen.text.prompts import PromptEncoder
from jaxgen.text.sources import SourceEncoder
from jaxgen.text.vocabulary import Vocabulary


class ModelPlan:
    """A model before its weights are read."""

    def __init__(
        self, options: ModelOptions, hardware: Hardware | None = None, *, commit: str | None = None
    ) -> None:
        """`commit` pins what `options.revision` stood for earlier."""
        self._target = target = StoredModel(options, commit)
        self._draft = _open_draft_model(options, target) if options.draft_model else None
        self.checkpoint = checkpoint = target.checkpoint
        # What the engine's programs take, as shapes.
        self.abstract_model: Model = (
            Drafted(target.device_shapes, self._draft.device_shapes) if self._draft else target.device_shapes
        )
        self.layout = Layout.choose(self.abstract_model, hardware or Hardware.detect_local(), options.mesh)
        if self.layout.replica_size > 1 and (target.schemes or (self._draft and self._draft.schemes)):
            # A group that two devices share has a scale on each.
            model, draft = self.get_sharded_shapes(self.layout.rules.abstract_mesh)
            self.abstract_model = Drafted(model, draft) if draft else model
        self.hosts_per_replica = self.layout.hosts_per_replica
        self.kernel_choice, self.plan = plan_model(self.abstract_model, self.layout, options)
        self._options, self.dtype = options, target.dtype
        self._tokenizer_files = Checkpoint.open(options.tokenizer) if options.tokenizer else None
        tokenizer = (self._tokenizer_files or checkpoint).read_tokenizer()
        if options.chat_template is not None:
            set_chat_template(tokenizer, options.chat_template)
        defaults = CheckpointDefaults.from_files(
            checkpoint.read_json("generation_config.json"), target.config, tokenizer
        )
        features = checkpoint.read_audio_features() if target.device_shapes.audio else None
        self.builder = create_request_builder(
            target.device_shapes.spec, self.plan, tokenizer, defaults, features
        )
        if self._draft and not self.builder.vocabulary.is_compatible_with(
            Vocabulary.from_tokenizer(self._draft.checkpoint.read_tokenizer())
        ):
            raise JaxgenError(
                f"The `draft_model` {options.draft_model} has another vocabulary than {options.model}."
            )

    def get_sharded_shapes(self, mesh: AbstractMesh) -> tuple[Transformer, Transformer | None]:
        """Returns the model and any draft model, for a dry run."""
        return self._target.get_sharded_shapes(mesh), self._draft.get_sharded_shapes(
            mesh
        ) if self._draft else None

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What a job records of the model. The first use of local weights reads them all, to hash them."""
        options, adapter = self._options, self._target.adapter
        return {
            "name": options.model,
            "revision": options.revision,
            "commit": self.checkpoint.commit,
            "fingerprint": self.checkpoint.compute_fingerprint(),
            "weights_source": "checkpoint",
            "tokenizer": self._tokenizer_files
            and self._tokenizer_files.compute_fingerprint(include_weights=False),
            "adapter": adapter and adapter.files.compute_fingerprint(),
            **({"chat_template": self.builder.tokenizer.chat_template} if options.chat_template else {}),
            "dtype": self.dtype,
            "int8_weights": options.int8_weights or None,
            "int8_cache": options.int8_cache or None,
        } | {name: True for name in ("fp8_weights", "fp8_cache") if getattr(options, name)}

    @functools.cached_property
    def language_model(self) -> LanguageModel:
        enable_persistent_cache()
        mesh = self.layout.create_local_mesh()
        model, draft = self._target.load(mesh), self._draft.load(mesh) if self._draft else None
        save = functools.partial(save_checkpoint, self.checkpoint, self._target.sources, mesh)
        kernels = verify_kernels(self.kernel_choice, model.spec, mesh)
        plan = self._update_plan(Drafted(model, draft) if draft else model)
        return LanguageModel(model, self.builder, mesh, plan, kernels, self.identity, save, draft)

    def _update_plan(self, model: Model) -> MemoryPlan:
        """The tensors may untie the head, or quantise other modules than the config says."""
        if len(jax.tree.leaves(model)) == len(jax.tree.leaves(self.abstract_model)):
            return self.plan
        _, plan = plan_model(model, self.layout, self._options)
        if plan.context_length < self.plan.context_length:
            raise JaxgenError(
                "The tensors contradict the config's `tie_word_embeddings` or `quantization_config`, which "
                f"leaves less memory than was planned. Set `cache_tokens` to {plan.context_length} or less."
            )
        return plan


def _open_draft_model(options: ModelOptions, target: StoredModel) -> StoredModel:
    draft = StoredModel(ModelOptions.parse({"model": options.draft_model, "dtype": target.dtype}))
    spec, draft_spec = target.device_shapes.spec, draft.device_shapes.spec
    if spec.source_length or spec.short_context or draft_spec.source_length or options.speculation is False:
        raise JaxgenError("`draft_model` needs `speculation`, two decoder-only models, and no longrope.")
    return draft


def create_request_builder(
    spec: ModelSpec,
    plan: MemoryPlan,
    tokenizer: Any,
    defaults: CheckpointDefaults,
    audio_features: Any = None,
) -> RequestBuilder:
    common = tokenizer, Vocabulary.from_tokenizer(tokenizer), spec.vocab_size
    encoder = PromptEncoder(*common, plan.context_length, spec.embed)
    if spec.source_length and audio_features:
        from jaxgen.text.speech import SpeechEncoder  # Its libraries are slow to import.

        if spec.source_length > plan.row_pages * plan.page_size:
            raise JaxgenError(
                f"The cache must hold at least the {spec.source_length:,} tokens of one recording."
            )
        encoder = SpeechEncoder(*common, spec.source_length, features=audio_features)
    elif spec.source_length:
        encoder = SourceEncoder(*common, min(spec.source_length, plan.row_pages * plan.page_size))
    return RequestBuilder(encoder, defaults, spec, plan)


def plan_model(model: Model, layout: Layout, options: ModelOptions) -> tuple[KernelChoice, MemoryPlan]:
    """The memory plan is for one attention group."""
    choice = choose_model_kernels(model, layout)
    plan = MemoryPlan.choose(model, layout, choice.kernels, options)
    if plan.context_length < model.spec.context_length < UNLIMITED and not options.cache_tokens:
        logging.getLogger("jaxgen").warning(
            "Memory limits the context to %d of the model's %d tokens.",
            plan.context_length,
            model.spec.context_length,
        )
    return choice, plan
