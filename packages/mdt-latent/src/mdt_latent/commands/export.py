"""`mdt-latent-export`: the averaged weights as one file."""

from gencore import UserError
from gencore.console import say
from gencore.runs import export_model, export_torch
from mdt_latent.commands.arguments import Export
from mdt_latent.method.conv_dit import ConvDiT
from mdt_latent.original.checkpoints import as_checkpoint
from mdt_latent.pipeline import build, latest_in, read


def export(args: Export) -> None:
    saved = read(args.model, **args.choices())
    model = build(saved, args.model, "cpu")
    if args.format == "safetensors":
        out = export_model(saved, args.out, latest_in(args.model), overwrite=args.overwrite)
        say(f"Wrote {out}.")
        return
    if isinstance(model, ConvDiT):
        raise UserError(
            f"{args.model} is a ConvDiT, whose layers the code of TREAD and MaskDiT does not have. "
            "Use --format safetensors."
        )
    if model.condition.encoder:
        raise UserError(
            f"{args.model} has the condition {model.condition.kind}, and the code of TREAD and "
            "MaskDiT knows only classes. Use --format safetensors."
        )
    maskdit = args.format == "maskdit" or bool(model.decoder_blocks)
    content = as_checkpoint(saved, model.state_dict(), maskdit=maskdit)
    out = export_torch(content, saved, args.out, latest_in(args.model), overwrite=args.overwrite)
    say(f"Wrote {out}, in the format of {'MaskDiT' if maskdit else 'TREAD'}.")
