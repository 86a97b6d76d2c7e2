"""`paella-export`: the averaged weights as one file."""

from functools import partial

from torch import Tensor

from gencore.commands import Card, checked_samples, load_model, write_export
from gencore.data import Source, scan
from paella.data.examples import pixels
from paella.evaluate import training_images
from paella.flags import Export
from paella.pipeline import Pipeline, load


def export(args: Export) -> None:
    paella, is_original = load_model(args, load), args.format == "original"
    if paella.saved.description["tokenizer"] is not None:
        paella.tokenizer()  # refuses one of another vocabulary
    sizes = paella.network.sizes
    if is_original and (sizes["c_r"], sizes["num_heads"]) != (64, 8):
        args.refuse_loss(
            f"`c_r` {sizes['c_r']} and `num_heads` {sizes['num_heads']}, only 64 and 8"
        )
    prompt = "" if paella.is_unconditional else '["a pier at dusk"], '
    card = Card(
        f"A U-Net that denoises a grid of tokens, out of {sizes['num_labels']:,}. It draws a "
        f"picture for {'a prompt' if prompt else 'no condition'}.",
        example=f'model.generate({prompt}num=4, pil=True)[0].save("sample.png")',
        draw=partial(checked_samples, args, load, training_images, _draw),
    )
    write_export(args, paella.saved, paella.state_dict() if is_original else None, card)


def _draw(paella: Pipeline, count: int, source: Source | None) -> Tensor:
    if source is None or paella.is_unconditional:
        return paella.generate(num=count)
    captions = next(scan(source, pixels(paella.side()), batch_size=count, limit=count))["caption"]
    return paella.generate([captions[n % len(captions)] for n in range(count)])
