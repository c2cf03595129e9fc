"""Placeholders such as #NAME#, and the artificial details that take their place."""

import re
import warnings
from collections.abc import Mapping

from hushgrad.data.dialogues.corpus import Corpus
from hushgrad.data.dialogues.details import Inventor, find_locale, make_faker
from hushgrad.data.dialogues.turns import Detail, Turn
from hushgrad.errors import HushgradWarning

# Any other placeholder gets a code, and its own name as its type.
_TYPES = {
    "NAME": "name", "PERSON": "name", "PRS_ORG": "organisation", "ORG": "organisation",
    "COMPANY": "organisation", "ORGANIZATION": "organisation", "PHONENUMBER": "phone",
    "PHONE_NUMBER": "phone", "EMAIL_ADDRESS": "email", "ALPHANUMERIC_ID": "id", "DEVICEID": "id",
    "DEVICE": "id", "CREDITCARD": "card", "CREDIT_CARD": "card", "IP_ADDRESS": "ip",
}  # fmt: skip
# The second half is for MAIA's damaged ones, which have lost a mark or their first letters.
PLACEHOLDER = re.compile(r"#([A-Z]{2}[A-Z_-]*?)(?:[_-]?(\d+))?#|#?(PRS_ORG|(?:AL)?PHANUMERIC_ID)#?")
# A kind and its number. #PHONENUMBER-1# is another phone than #PHONENUMBER#.
Key = tuple[str, str]


def key_of(found: re.Match[str]) -> Key:
    kind = (found[1] or found[3]).replace("-", "_")
    return "ALPHANUMERIC_ID" if kind == "PHANUMERIC_ID" else kind, found[2] or ""


def type_of(key: Key) -> str:
    return _TYPES.get(key[0], key[0].lower())


def keys_in(text: str) -> list[Key]:
    return [key_of(found) for found in PLACEHOLDER.finditer(text)]


def keys_of(turn: Turn) -> list[Key]:
    texts = (*turn.prefixes, *turn.texts)
    return list(dict.fromkeys(key for text in texts for key in keys_in(text)))


def filled(text: str, values: Mapping[Key, str]) -> str:
    return PLACEHOLDER.sub(lambda found: values[key_of(found)], text)


def default_locale(sides: list[str]) -> str:
    """That of the language other than English, which is most often the customer's."""
    spoken = sorted(sides, key=lambda side: side.startswith("en"))
    found = (find_locale(side) or find_locale(side.partition("_")[0]) for side in spoken)
    return next(filter(None, found), "en_US")


def fill(corpus: Corpus, locale: str, seed: int) -> None:
    """Give each placeholder one value throughout its dialogue, which no other dialogue has."""
    faker = make_faker(locale, seed)
    inventor, lopsided = Inventor(faker), []
    for dialogue in sorted(corpus.dialogues, key=lambda each: each.id):
        values: dict[Key, str] = {}
        # With one stream for all, files prepared apart would begin with the same details.
        own = dialogue.id if corpus.named else repr(dialogue.turns[0].texts)
        for turn in dialogue.turns:
            for key in (keys := keys_of(turn)):
                if key not in values:
                    faker.seed_instance(f"{seed} {own} {key}")
                    values[key] = inventor.fresh(type_of(key))
            if len({frozenset(keys_in(text)) for text in turn.texts}) > 1:
                lopsided.append(turn.row)
            turn.prefixes = [filled(text, values) for text in turn.prefixes]
            turn.texts = [filled(text, values) for text in turn.texts]
            new = (Detail(type_of(key), values[key], faker.locales[0]) for key in keys)
            turn.details = [*(turn.details or ()), *new]
    if lopsided:
        more = f" (so have {len(lopsided) - 1:,} more)" if len(lopsided) > 1 else ""
        warnings.warn(
            f"{corpus.origin.place(min(lopsided))} has a placeholder on one side only{more}. It "
            "was filled all the same. Check that the sides are aligned there.",
            HushgradWarning,
            stacklevel=2,
        )
