"""When two spellings name one class."""

import re
import unicodedata

__all__ = ["class_key"]


def class_key(name: str) -> str:
    """The same for "Sun_flower" and "sun flower". The case of a single letter is its meaning."""
    text = unicodedata.normalize("NFKC", name).strip()
    text = re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", text)
    return text.casefold().rstrip(".") if len(text) > 1 else text
