"""Where a text may be parted, and how wide it is, in scripts with spaces and without."""

import unicodedata

# By the first word of a character's name in Unicode.
_UNSPACED = (
    *("CJK", "IDEOGRAPHIC", "FULLWIDTH", "HIRAGANA", "KATAKANA", "BOPOMOFO"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
)
# Letters that belong to the one after them, and to the one before.
_LEADING = "เแโใไເແໂໃໄ\u17d2\u1039\u200d"
_TRAILING = "ะาำๅๆฯະາຳໆー々ゝゞヽヾぁぃぅぇぉっゃゅょゎァィゥェォッャュョヮ\u200d"

SENTENCE_ENDS = tuple(".!?…。\uff01\uff1f؟\u06d4।॥።\u0589။។།")
CLAUSE_ENDS = tuple(",;:—\u2013、\uff0c\uff1b\uff1a،؛၊")


def begins_word(before: str, after: str) -> bool:
    """Where words have no spaces between them, nearly any character begins one."""
    if not before.strip() or not after:
        return False
    if after[0].isspace() or before[-1].isspace():
        return True
    is_unspaced = any(unicodedata.name(c, "").startswith(_UNSPACED) for c in before[-1] + after[0])
    return is_unspaced and not clings(before[-1], after[0])


def clings(before: str, after: str) -> bool:
    """Whether no line may end between these two characters."""
    if before in _LEADING or after in _TRAILING or _opens(before):
        return True
    return unicodedata.category(after)[0] in "MP" and not _opens(after)


def without_closers(text: str) -> str:
    """Less the quotation marks and brackets at its end."""
    while text and (text[-1] in "\"'" or unicodedata.category(text[-1]) in ("Pe", "Pf", "Pi")):
        text = text[:-1]
    return text


def width(text: str) -> int:
    """In characters, of which the square ones of East Asia count twice."""
    return len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text)


def _opens(character: str) -> bool:
    return unicodedata.category(character) in ("Ps", "Pi")
