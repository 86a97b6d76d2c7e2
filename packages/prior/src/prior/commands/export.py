"""`prior-export`: the averaged weights as one file."""

from gencore import UserError
from gencore.console import say, warn
from gencore.runs import export_model, export_torch
from prior.commands.arguments import Export
from prior.pipeline import build, read_prior


def export(args: Export) -> None:
    saved = read_prior(args.model, args.ema_width)
    prior = build(saved, args.model, "cpu")
    if args.format == "safetensors":
        out = export_model(saved, args.out, args.model, overwrite=args.overwrite)
    elif prior.text_dim != prior.image_dim:
        raise UserError(
            f"The original's class has one width for text and images; this model has "
            f"{prior.text_dim} and {prior.image_dim}. Use --format safetensors."
        )
    else:
        if prior.space.normalize or prior.space.embedding_scale:
            warn("this format cannot record that the model's embeddings are normalised or scaled.")
        out = export_torch(
            prior.state_dict(), saved, args.out, args.model, overwrite=args.overwrite
        )
    say(f"Wrote {out}.")
