"""`mdt-latent-export`: the averaged weights as one file."""

from gencore.console import say
from gencore.runs import export_model, export_path, write_card, write_torch_file
from mdt_latent.commands import Export
from mdt_latent.original_files import as_checkpoint
from mdt_latent.trained import build, latest_in, read


def export(args: Export) -> None:
    saved = read(args.model, **args.choices())
    model = build(saved, args.model, "cpu")
    if args.format == "safetensors":
        say(f"Wrote {export_model(saved, args.out, latest_in(args.model))}.")
        return
    out = export_path(export_path(args.out, args.model), latest_in(args.model))
    maskdit = args.format == "maskdit" or bool(model.decoder_blocks)
    write_torch_file(as_checkpoint(saved, model.state_dict(), maskdit=maskdit), out)
    write_card(saved, out, args.model)
    say(f"Wrote {out}, in the format of {'MaskDiT' if maskdit else 'TREAD'}.")
