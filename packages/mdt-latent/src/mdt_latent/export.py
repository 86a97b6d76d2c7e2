"""`mdt-latent-export`: the averaged weights as one file."""

from dataclasses import replace

from gencore import UserError
from gencore.commands import load_model, write_export
from gencore.console import say
from mdt_latent.flags import Export
from mdt_latent.method.conv_dit import ConvDiT
from mdt_latent.original.checkpoints import as_checkpoint, latest_in
from mdt_latent.pipeline import load


def export(args: Export) -> None:
    model, content = load_model(args, load), None
    if args.format != "safetensors":
        if isinstance(model.network, ConvDiT):
            raise UserError(
                f"{args.model} is a ConvDiT, whose layers the code of TREAD and MaskDiT does not "
                "have. Use --format safetensors."
            )
        if model.condition.encoder:
            raise UserError(
                f"{args.model} has the condition {model.condition.kind}, and the code of TREAD and "
                "MaskDiT knows only classes. Use --format safetensors."
            )
        maskdit = args.format == "maskdit" or bool(model.network.decoder_blocks)
        content = as_checkpoint(model.saved, model.state_dict(), maskdit=maskdit)
        say(f"The file has the format of {'MaskDiT' if maskdit else 'TREAD'}.")
    write_export(replace(args, model=str(latest_in(args.model))), model.saved, content)
