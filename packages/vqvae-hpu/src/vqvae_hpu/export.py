"""`vqvae-hpu-export`: the weights as one file."""

from collections.abc import Mapping
from typing import Any

from gencore import UserError
from gencore.console import say, warn
from gencore.runs import export_path, write_model, write_torch_file
from vqvae_hpu.commands import Export
from vqvae_hpu.scales import PUBLISHED
from vqvae_hpu.trained import build, read_tokenizer, with_scales

# What VAR's class has no argument for.
_FIXED_IN_VAR = {"ch_mult": [1, 1, 2, 2, 4], "num_res_blocks": 2, "mask_mode": "none"}
# What the shapes of bare weights cannot tell, and what `load` then assumes.
_UNRECORDED = {"v_patch_nums": list(PUBLISHED), "using_znorm": False, "quant_resi": 0.5}


def export(args: Export) -> None:
    saved = with_scales(read_tokenizer(args.model), args.model, args.image_size, args.v_patch_nums)
    out = export_path(args.out, args.model)
    vqvae, shape = build(saved, args.model), saved.description
    if args.format == "safetensors":
        write_model(saved, out)
        say(f"Wrote {out}.")
        return
    misfits = _differences(shape, _FIXED_IN_VAR)
    if misfits and args.format == "var":
        raise UserError(
            f"VAR's class cannot hold a model with {misfits}. Train with --preset original "
            "--mask-mode none, or from VAR's weights; or use --format original or safetensors."
        )
    write_torch_file(vqvae.state_dict(), out)
    if unrecorded := _differences(shape, _UNRECORDED):
        warn(f"this format cannot record {unrecorded}. Whoever loads it must be told.")
    arguments = ", ".join(f"{k}={v}" for k, v in shape.items() if k not in _FIXED_IN_VAR)
    how = f"VAR's class cannot hold {misfits}" if misfits else f"In VAR: VQVAE({arguments})"
    say(f"Wrote {out}. {how}.")


def _differences(shape: Mapping[str, Any], usual: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {shape[key]}" for key in usual if shape[key] != usual[key])
