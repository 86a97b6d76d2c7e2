"""Whether text encoders can read captions and prompts: to their end, and in their script."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from gencore.console import warn
from gencore.encoders.base import MARK, TextEncoder, Tokens
from gencore.errors import UserError

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MOST_UNKNOWN_IN_A_CAPTION, _MOST_UNKNOWN_IN_A_PROMPT = 0.2, 0.45


def needed_length(encoders: Sequence[TextEncoder], captions: Sequence[str]) -> int:
    """The tokens of the longest caption, as far as an encoder can read it."""
    lengths = (min(len(row), one.limit) for one in encoders for row in one.tokens(captions))
    return max(lengths, default=0)


def check_captions(
    encoders: Sequence[TextEncoder], captions: Sequence[str], most_lost: float, flag: str
) -> None:
    """Refuses if over the share `most_lost` of them are unknown words, or read as another does.

    `flag` is the one that names the encoders.
    """
    readings = list(zip(*(encoder.tokens(captions) for encoder in encoders), strict=True))
    names = " and ".join(encoder.name for encoder in encoders)
    alike: dict[Hashable, dict[str, int]] = defaultdict(dict)
    seen = [
        tuple(tuple(row[: one.length]) for row, one in zip(rows, encoders, strict=True))
        for rows in readings
    ]
    for place, tokens in enumerate(seen):
        alike[tokens].setdefault(_wording(captions[place]), place)
    unknown = [n for n, rows in enumerate(readings) if _unknown(rows) > _MOST_UNKNOWN_IN_A_CAPTION]
    confused = [place for place, tokens in enumerate(seen) if len(alike[tokens]) > 1]
    if not (lost := {*unknown, *confused}):
        _warn_if_cut([one.length for one in encoders], captions, readings)
        return
    way_out = f"Give a multilingual encoder: {flag} {MULTILINGUAL}"
    if 2 * len(unknown) >= len(lost):
        problem = f"does not know the words of {captions[unknown[0]][:80]!r}"
    else:
        first, second, *_ = alike[seen[confused[0]]].values()
        problem = f"cannot tell {captions[first][-60:]!r} from {captions[second][-60:]!r}"
        if readings[first] != readings[second]:
            problem += f", as only {max(one.length for one in encoders)} tokens are read"
            way_out = f"Shorten the captions, or give an encoder that reads more with {flag}"
            if needed_length(encoders, captions) > max(one.length for one in encoders):
                way_out = "Raise --text-length"
    problem = (
        f"{len(lost):,} of {len(captions):,} captions are lost: the encoder ({names}) {problem}."
    )
    if len(lost) > most_lost * len(captions):
        raise UserError(f"{problem} {way_out}\nTo accept it, raise --source.max-bad-share.")
    warn(problem)


def check_prompts(
    encoders: Sequence[TextEncoder], prompts: Sequence[str], *, to_limit: bool = True
) -> None:
    """Refuses a prompt of unknown words, and warns of one that is not read whole.

    Unless they are read `to_limit`, prompts are cut to each encoder's `length`.
    """
    prompts = list(dict.fromkeys(prompts))
    readings = list(zip(*(encoder.tokens(prompts) for encoder in encoders), strict=True))
    names = " and ".join(encoder.name for encoder in encoders)
    for prompt, rows in zip(prompts, readings, strict=False):
        if _unknown(rows) > _MOST_UNKNOWN_IN_A_PROMPT:
            raise UserError(
                f"This model reads prompts with {names}, which does not know the words of "
                f"{prompt[:80]!r}. Use the language of its captions, or train a model with a "
                f"multilingual encoder such as {MULTILINGUAL}."
            )
        if _unknown(rows):
            warn(f"{names} does not know some characters of {prompt[:80]!r}, so they do not count.")
    _warn_if_cut([one.limit if to_limit else one.length for one in encoders], prompts, readings)


def _warn_if_cut(
    lengths: Sequence[int], texts: Sequence[str], readings: Sequence[Sequence[Tokens]]
) -> None:
    cut = [
        text
        for text, rows in zip(texts, readings, strict=False)
        if all(len(row) > length for row, length in zip(rows, lengths, strict=True))
    ]
    if cut:
        warn(f"only {max(lengths)} tokens are read of {len(cut):,} text(s), as of {cut[0][:60]!r}.")


def _unknown(readings: Sequence[Tokens]) -> float:
    """The share of unknown tokens, to the encoder that knows most."""
    texts = ([token for token in row if token is not MARK] for row in readings)
    return min(text.count(None) / max(len(text), 1) for text in texts)


def _wording(caption: str) -> str:
    """Without what people type either way. The case of a single letter is its meaning."""
    words = re.sub(r"[\s.,;:!?'\"_-]+", " ", caption).strip()
    return words.casefold() if len(words) > 1 else words
