"""`paella-export`: the averaged weights as one file."""

from gencore.console import say, warn
from gencore.runs import export_model, export_torch
from paella.commands.arguments import Export
from paella.pipeline import build, read_paella


def export(args: Export) -> None:
    saved = read_paella(args.model, args.tokenizer, args.text_encoders, args.ema_width)
    paella = build(saved, args.model, "cpu")
    if saved.description["tokenizer"] is not None:
        paella.tokenizer()  # refuses one of another vocabulary
    if args.format == "safetensors":
        out = export_model(saved, args.out, args.model, overwrite=args.overwrite)
    else:
        if (paella.sizes["c_r"], paella.sizes["num_heads"]) != (64, 8):
            warn(
                "this format cannot record c_r and num_heads, and its readers assume 64 and 8. "
                f"Build the U-Net with {paella.sizes}."
            )
        out = export_torch(
            paella.state_dict(), saved, args.out, args.model, overwrite=args.overwrite
        )
    say(f"Wrote {out}.")
