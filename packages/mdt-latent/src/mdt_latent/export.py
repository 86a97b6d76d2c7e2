"""`mdt-latent-export`: the averaged weights as one file."""

from gencore.console import say
from gencore.runs import export_path, write_model, write_torch_file
from mdt_latent.commands import Export
from mdt_latent.original_files import as_checkpoint
from mdt_latent.trained import build, latest_in, read


def export(args: Export) -> None:
    saved = read(args.model, **args.unrecorded())
    out = export_path(export_path(args.out, args.model), latest_in(args.model))
    model = build(saved, args.model, "cpu")
    if args.format == "safetensors":
        write_model(saved, out)
        say(f"Wrote {out}.")
        return
    maskdit = args.format == "maskdit" or bool(model.decoder_blocks)
    write_torch_file(as_checkpoint(saved, model.state_dict(), maskdit=maskdit), out)
    say(f"Wrote {out}, in the format of {'MaskDiT' if maskdit else 'TREAD'}.")
