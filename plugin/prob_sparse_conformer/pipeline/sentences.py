"""Find where sentences end. The period of an abbreviation or an ordinal does not end one."""

import re
from collections.abc import Sequence

TERMINATOR = re.compile(r"[.?!\u2026\u3002\uff1f\uff01]\W*$")
# Titles, and abbreviations that a name, a noun or a number follows, in European languages.
TITLES = "Mrs?|Ms|Dra?|Prof|St|Sra?|Srta|Mme|Mlle|Hr|Fr|Sig|Dott|Ing|Mgr|Gen|Gov|Sen|Rev|Capt|Lt|Mt"
SHORT_FORMS = (
    "approx|ave|bzw|ca|cf|co|corp|dept|dhr|dr|etc|evtl|ggf|inc|inkl|jr|ltd|mevr|mio|mrd|np|nr|"
    "prof|resp|sog|str|tzv|ul|usw|vgl|vol|vs|zzgl|\u0443\u043b|\u0433\u0433|\u0440\u0443\u0431"
)
ABBREVIATION = re.compile(
    rf"\W*(?:{TITLES}|(?i:{SHORT_FORMS})"
    r"|(?:[^\W\d]{1,2}\.)+[^\W\d]{1,2}"  # U.S., z.B.
    r"|(?![I\u044f\u00e8\u00e9])[^\W\d\u2e80-\U0003ffff]"  # an initial; those four are words
    r"|\d{1,3}|\d\d?\.\d\d?|[IVX]{2,})\."  # an ordinal or a date
)
# An abbreviation may be a sentence's last word too. These words show that it is.
SENTENCE_STARTER = re.compile(
    r"\W*(?:I|He|She|It|We|You|They|The|This|That|There|Then|And|But|So|What|How|Yes|Okay|"
    r"Ich|Er|Es|Wir|Der|Die|Das|Dann|Und|Aber|Je|Il|Elle|Nous)(?:[,'\u2019]\w*)?"
)


def find_sentence_ends(words: Sequence[str]) -> list[bool]:
    """Return whether each word but the last ends a sentence."""
    words = [word.strip() for word in words]
    is_cased = any(word[:1].isupper() for word in words)

    def ends_sentence(word: str, following: str) -> bool:
        if ABBREVIATION.fullmatch(word) or (word == "No." and following[:1].isdigit()):
            return bool(SENTENCE_STARTER.fullmatch(following))
        if word.endswith(".") and is_cased and following.islower():  # an unlisted abbreviation
            return False
        return bool(TERMINATOR.search(word))

    return list(map(ends_sentence, words, words[1:]))
