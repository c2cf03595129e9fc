"""Languages as columns and files name them, and what a support chat's two parties are called."""

import re

from hushgrad.data import headers

NAMES = {
    "af": "afrikaans", "ar": "arabic", "bg": "bulgarian", "bn": "bengali", "ca": "catalan",
    "cs": "czech", "cy": "welsh", "da": "danish", "de": "german", "el": "greek", "en": "english",
    "es": "spanish", "et": "estonian", "eu": "basque", "fa": "persian", "fi": "finnish",
    "fr": "french", "ga": "irish", "gl": "galician", "he": "hebrew", "hi": "hindi",
    "hr": "croatian", "hu": "hungarian", "id": "indonesian", "is": "icelandic", "it": "italian",
    "ja": "japanese", "ko": "korean", "lt": "lithuanian", "lv": "latvian", "ms": "malay",
    "nl": "dutch", "no": "norwegian", "pl": "polish", "pt": "portuguese", "ro": "romanian",
    "ru": "russian", "sk": "slovak", "sl": "slovenian", "sr": "serbian", "sv": "swedish",
    "sw": "swahili", "ta": "tamil", "th": "thai", "tr": "turkish", "uk": "ukrainian", "ur": "urdu",
    "vi": "vietnamese", "zh": "chinese",
}  # fmt: skip
_CODES = {name: code for code, name in NAMES.items()}
_TEXT = r"(?:sentence|text|utterance|message|content|body|translation)"
_PARTIES = {
    "customer": {
        "de": "Kunde", "en": "Customer", "es": "Cliente", "fr": "Client", "it": "Cliente",
        "ja": "顧客", "ko": "고객", "nl": "Klant", "pt": "Cliente", "zh": "客户",
    },
    "agent": {
        "de": "Agent", "en": "Agent", "es": "Agente", "fr": "Agent", "it": "Agente",
        "ja": "担当者", "ko": "상담원", "nl": "Medewerker", "pt": "Agente", "zh": "客服",
    },
}  # fmt: skip
_PARTY_OF = {word.casefold(): party for party, by in _PARTIES.items() for word in by.values()}


def code(name: str) -> str | None:
    """de for DE or German, and pt_br for pt-BR."""
    words = headers.folded(name).replace("-", "_")
    found = re.fullmatch(r"([a-z]{2})(_([a-z]{2}|hans|hant))?", words)
    return words if found and found[1] in NAMES else _CODES.get(words)


def of_column(name: str) -> str | None:
    """The language of a column such as de, German, de_sentence or translation.de."""
    words = headers.words(name)
    bare = re.sub(rf"^{_TEXT} | {_TEXT}$", "", words).strip("()")
    # These are far more often an id, a number and milliseconds.
    return None if bare in ("id", "no", "ms") else code(bare.replace(" ", "_"))


def party(speaker: str) -> str | None:
    """customer or agent, if the speaker is called that in some language."""
    return _PARTY_OF.get(speaker.casefold())


def speaker_in(language: str, speaker: str) -> str:
    return _PARTIES.get(party(speaker) or "", {}).get(language.partition("_")[0], speaker)
