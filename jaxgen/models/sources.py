"""How a family names its modules' tensors in a checkpoint."""

from dataclasses import dataclass, replace

SKIPPED = "skipped"  # A key of `Sources`, for stored modules that generation does not use.


@dataclass(frozen=True)
class Source:
    """A module in a checkpoint. `{}` in its name stands for the layer's index."""

    name: str
    transposed: bool = False  # Stored as [inputs, outputs].
    outputs: range | None = None  # The outputs to take from a module that fuses several projections.
    aliases: tuple[str, ...] = ()  # Other names that checkpoints use for it.
    optional: bool = False  # If it is not stored, a head is the embedding, and a bias is zero.
    bare: bool = False  # `name` is a tensor's whole name, with no `.weight` to add.
    expert: int | None = None  # The index into a tensor that stacks experts. Its bias is `NAME_bias`.
    alternative: "Source | None" = None  # Another layout, which is read if this one is not stored.


type Sources = dict[str, list[Source]]  # By module path. Several are concatenated along the FUSED axis.


def is_skipped(tensor_name: str, sources: Sources) -> bool:
    modules = (name for source in sources.get(SKIPPED, ()) for name in (source.name, *source.aliases))
    # A checkpoint of the base model, without a head, lacks the first component of each name.
    return any(tensor_name.startswith((f"{name}.", f"{name.partition('.')[2]}.")) for name in modules)


def nest_language_model(sources: Sources) -> Sources:
    """Returns a text model's sources under the names that they have in a multimodal checkpoint."""

    def rename(source: Source) -> Source:
        name = source.name.replace("model.", "model.language_model.", 1)
        return replace(source, name=name, alternative=source.alternative and rename(source.alternative))

    return {path: list(map(rename, group)) for path, group in sources.items()}
