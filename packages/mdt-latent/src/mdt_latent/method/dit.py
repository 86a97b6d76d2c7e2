"""DiT, with MaskDiT's decoder (Zheng et al., 2024) and TREAD's routes (Krause et al., 2025)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mdt_latent.method import layers
from mdt_latent.method.sizes import as_route, check_routes, check_width, rows_and_columns
from mdt_latent.method.token_dropping import from_patches, put_back, take


class DiT(nn.Module):
    """The arguments of `forward` choose the mode. The model draws nothing at random.

    `input_size` is the side of the latents, or their height and width.
    """

    coarsening = 1
    """Its blocks see every pixel, unlike those of a `ConvDiT` with a head."""

    def __init__(
        self,
        input_size: int | Sequence[int] = 32,
        patch_size: int = 2,
        in_channels: int = 4,
        hidden_size: int = 1152,
        depth: int = 28,
        num_heads: int = 16,
        mlp_ratio: float = 4.0,
        num_classes: int = 1000,
        routes: Sequence[Mapping[str, Any] | Sequence[Any]] = (),
        decoder_depth: int = 0,
        decoder_hidden_size: int = 512,
        decoder_num_heads: int = 16,
        zero_init: bool = True,
        condition_width: int = 0,
        picture_channels: int = 0,
        picture_scale: int = 1,
    ) -> None:
        super().__init__()
        self.input_size, self.patch_size = input_size, patch_size
        self.in_channels, self.num_classes = in_channels, num_classes
        self.condition_width = condition_width
        self.routes = tuple(map(as_route, routes))
        check_routes(self.routes, depth)
        check_width(hidden_size, num_heads)
        self.grid, width = rows_and_columns(input_size, patch_size), hidden_size
        last_width = decoder_hidden_size if decoder_depth else width

        self.pos_embed = layers.position_table(self.grid, width)
        self.x_embedder = layers.PatchEmbedder(in_channels, width, patch_size)
        self.t_embedder = layers.TimeEmbedder(width)
        self.y_embedder: nn.Module | None = None
        if condition_width:
            self.y_embedder = layers.VectorEmbedder(condition_width, width)
        elif num_classes:
            self.y_embedder = layers.LabelEmbedder(num_classes, width)
        self.blocks = nn.ModuleList(
            layers.Block(width, num_heads, mlp_ratio, width) for _ in range(depth)
        )
        if decoder_depth:
            check_width(last_width, decoder_num_heads, "decoder_")
            self.decoder_pos_embed = layers.position_table(self.grid, last_width)
            self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, last_width))
            self.decoder_layer = layers.Projection(width, last_width, width)
        self.decoder_blocks = nn.ModuleList(
            layers.Block(last_width, decoder_num_heads, mlp_ratio, width)
            for _ in range(decoder_depth)
        )
        self.final_layer = layers.Projection(last_width, patch_size**2 * in_channels, width)
        self.picture_embedder = None
        if picture_channels:
            self.picture_embedder = layers.PictureEmbedder(
                picture_channels, width, picture_scale * patch_size
            )
        self._initialise(zero_init)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        labels: Tensor | None,
        keep: Tensor | None = None,
        route_keep: Sequence[Tensor] | None = None,
    ) -> Tensor:
        """(B, C, H, W) to the same. The label `num_classes`, or None, means no class.

        With a `condition_width`, the labels are vectors (B, condition_width), and zeros mean none.
        With `picture_channels`, they are pictures, `picture_scale` times as large as x.
        Masked: only the tokens in `keep` (B, n) enter the blocks. Routed: only those in
        `route_keep`, one such tensor for each route, enter the blocks of that route.
        """
        if keep is not None and route_keep is not None:
            raise ValueError(
                "Give keep for the masked mode or route_keep for the routed, not both."
            )
        if route_keep is not None and len(route_keep) != len(self.routes):
            raise ValueError(f"route_keep needs {len(self.routes)} entries, one for each route.")
        c = self._condition(t, labels)
        h = self.x_embedder(x) + self.pos_embed
        if self.picture_embedder and labels is not None:
            h = h + self.picture_embedder(labels)
        h = self._encode(h if keep is None else take(h, keep), c, route_keep or ())

        if self.decoder_blocks:
            out = self.final_layer(self._decode(h, c, keep), c)
        elif keep is None:
            out = self.final_layer(h, c)
        else:
            blank = x.new_zeros(len(x), self.pos_embed.shape[1], self.patch_size**2 * x.shape[1])
            out = put_back(blank, keep, self.final_layer(h, c))
        return from_patches(out, self.patch_size, self.input_size).clone()  # FSDP warns of views

    @torch.no_grad()
    def spread_positions(self) -> None:
        """Start from bolder position tables. Checkpoints hold them, so any loader follows.

        On a grid a few tokens wide, most of DiT's frequencies hardly move, and a small model
        spends thousands of steps learning to tell the places apart.
        """
        for name, table in self.named_parameters():
            if name.endswith("pos_embed"):
                table.copy_(4 * layers.position_table(self.grid, table.shape[2], spacing=100))

    def _condition(self, t: Tensor, labels: Tensor | None) -> Tensor:
        c = self.t_embedder(t)
        if self.y_embedder is not None:
            if labels is None:
                labels = layers.no_condition(t, self.num_classes, self.condition_width)
            c = c + self.y_embedder(labels)
        return c[:, None]

    def _encode(self, h: Tensor, c: Tensor, route_keep: Sequence[Tensor]) -> Tensor:
        routes = self.routes if route_keep else ()
        starts = {route.start_layer_idx: route_keep[n] for n, route in enumerate(routes)}
        ends = [route.end_layer_idx for route in routes]
        for index, block in enumerate(self.blocks):
            if index in starts:
                everything, keep = h, starts[index]
                h = take(h, keep)
            # As in TREAD, where the two kinds of token meet again. Meta tensors have no autocast.
            if index - 1 in ends and not h.is_meta:
                with torch.autocast(h.device.type, enabled=False):
                    h = block(h, c.to(h.dtype))
            else:
                h = block(h, c)
            if index in ends:
                h = put_back(everything, keep, h)
        return h

    def _decode(self, h: Tensor, c: Tensor, keep: Tensor | None) -> Tensor:
        h = self.decoder_layer(h, c)
        if keep is not None:
            h = put_back(self.mask_token.expand(len(h), self.pos_embed.shape[1], -1), keep, h)
        h = h + self.decoder_pos_embed
        for block in self.decoder_blocks:
            h = block(h, c)
        return h

    def _initialise(self, zero_init: bool) -> None:
        for name, parameter in self.named_parameters():
            is_gate = "adaLN" in name or name.startswith(("final_layer", "decoder_layer"))
            if name.endswith("bias") or (zero_init and is_gate):
                nn.init.zeros_(parameter)
            elif name.startswith(("t_embedder", "y_embedder")):
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("weight"):
                nn.init.xavier_uniform_(parameter.view(len(parameter), -1))
        if isinstance(self.y_embedder, layers.VectorEmbedder):
            self.y_embedder.reset_parameters()
