"""`prior-export`: the averaged weights as one file."""

from gencore import UserError
from gencore.console import say, warn
from gencore.runs import export_model, export_path, write_card, write_torch_file
from prior.commands import Export
from prior.trained import build, read_prior


def export(args: Export) -> None:
    saved = read_prior(args.model, args.ema_width)
    prior = build(saved, args.model, "cpu")
    if args.format == "safetensors":
        out = export_model(saved, args.out, args.model)
    elif prior.text_dim != prior.image_dim:
        raise UserError(
            f"The original's class has one width for text and images; this model has "
            f"{prior.text_dim} and {prior.image_dim}. Use --format safetensors."
        )
    else:
        if prior.space.normalize or prior.space.embedding_scale:
            warn("this format cannot record that the model's embeddings are normalised or scaled.")
        out = export_path(args.out, args.model)
        write_torch_file(prior.state_dict(), out)
        write_card(saved, out, args.model)
    say(f"Wrote {out}.")
