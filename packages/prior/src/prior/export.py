"""`prior-export`: the averaged weights as one file."""

from gencore import UserError
from gencore.commands import Card, load_model, write_export
from prior.flags import Export
from prior.pipeline import load


def export(args: Export) -> None:
    prior, is_original = load_model(args, load), args.format == "original"
    if is_original and prior.network.text_dim != prior.network.image_dim:
        raise UserError(
            "The original's class has one width for text and images; this model has "
            f"{prior.network.text_dim} and {prior.network.image_dim}. Use --format safetensors."
        )
    if is_original and (prior.space.normalize or prior.space.embedding_scale):
        args.refuse_loss("that the model's embeddings are normalised or scaled")
    has_encoder = prior.space.text_encoder is not None
    asked = '["a pier at dusk"]' if has_encoder else "text_embeddings"
    card = Card(example=f"embeddings = model.generate({asked}, num=4)")
    write_export(args, prior.saved, prior.state_dict() if is_original else None, card)
