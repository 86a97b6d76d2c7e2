"""`paella-export`: the averaged weights as one file."""

from gencore.commands import load_model, write_export
from gencore.console import warn
from paella.flags import Export
from paella.pipeline import load


def export(args: Export) -> None:
    paella, is_original = load_model(args, load), args.format == "original"
    if paella.saved.description["tokenizer"] is not None:
        paella.tokenizer()  # refuses one of another vocabulary
    sizes = paella.network.sizes
    if is_original and (sizes["c_r"], sizes["num_heads"]) != (64, 8):
        warn(
            "this format cannot record c_r and num_heads, and its readers assume 64 and 8. "
            f"Build the U-Net with {sizes}."
        )
    write_export(args, paella.saved, paella.state_dict() if is_original else None)
