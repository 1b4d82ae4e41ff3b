"""Words and their lemmas for seq2seq.py: from a file, or made by rule."""

import csv
import io
import re
import unicodedata
from pathlib import Path

LONGEST_WORD = 60
LEAST_PAIRS = 10
_HEADINGS = {
    (word, lemma)
    for word in ("word", "form", "inflected", "inflection", "source", "input")
    for lemma in ("lemma", "base", "target", "output")
}
_SEPARATORS = {"\t": "a tab", ",": "a comma", ";": "a semicolon"}
Pairs = list[tuple[str, str]]


def read(path: Path) -> Pairs:
    """Raises ValueError with the line and the fix."""
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{path}: {error}. It must be a text file, saved as UTF-8.") from None
    pairs: Pairs = []
    separator = None
    for number, line in enumerate(io.StringIO(text), 1):
        if line.startswith("#") or not line.strip("\n\t ,;"):
            continue
        separator = separator or next((each for each in _SEPARATORS if each in line.strip()), ",")
        row = next(csv.reader([line[: 10 * LONGEST_WORD]], delimiter=separator, skipinitialspace=True))
        words = [word.strip() for word in row if word.strip()]
        if len(words) != 2 or max(map(len, words)) > LONGEST_WORD or "\0" in line:
            raise ValueError(
                f"{path}:{number}: expected a word, {_SEPARATORS[separator]} and its lemma, each of at most "
                f"{LONGEST_WORD} characters; found {line.strip()[:80]!r}"
            )
        pairs.append((words[0], words[1]))
    heading = tuple(word.lower() for word in pairs[0]) if pairs else ()
    if heading in _HEADINGS:
        pairs = pairs[1:]
    elif heading[::-1] in _HEADINGS:
        pairs = [(word, lemma) for lemma, word in pairs[1:]]
    pairs = list(dict.fromkeys(pairs))  # A repeat could land on both sides of the split.
    if len(pairs) < LEAST_PAIRS:
        raise ValueError(f"{path} has {len(pairs)} different pairs; training needs at least {LEAST_PAIRS}")
    return pairs


def by_rule() -> Pairs:
    """Regular endings on each word of Python's help text that also stands there with one of them."""
    from pydoc_data.topics import topics

    words = set(re.findall(r"\b[a-z]{3,12}\b", " ".join(topics.values())))
    bare = sorted(word for word in words if not re.search(r"(ed|ing|[^s]s|ly)$", word))
    lemmas = [word for word in bare if words.intersection(_inflections(word))]
    return list({form: lemma for lemma in lemmas for form in (lemma, *_inflections(lemma))}.items())


def _inflections(lemma: str) -> list[str]:
    doubled = lemma + lemma[-1] if re.fullmatch(r"[^aeiou]*[aeiou][^aeiouwxy]", lemma) else lemma
    if re.search(r"[^aeiou]y$", lemma):
        return [lemma[:-1] + "ies", lemma[:-1] + "ied", lemma + "ing"]
    third_person = lemma + ("es" if re.search(r"(s|x|z|ch|sh)$", lemma) else "s")
    return [third_person, doubled.removesuffix("e") + "ed", re.sub(r"(?<!e)e$", "", doubled) + "ing"]
