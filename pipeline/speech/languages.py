"""The ways in which people name a language, and the codes that Whisper has for them."""

import re

# Each code, then its English names and its other codes.
_SPELLINGS = """
    af afrikaans; am amharic; ar arabic; as assamese; az azerbaijani; ba bashkir; be belarusian;
    bg bulgarian; bn bengali,bangla; bo tibetan; br breton; bs bosnian; ca catalan,valencian;
    cs czech; cy welsh; da danish; de german; el greek; en english; es spanish,castilian;
    et estonian; eu basque; fa persian,farsi; fi finnish; fo faroese; fr french; gl galician;
    gu gujarati; ha hausa; haw hawaiian; he hebrew,iw; hi hindi; hr croatian;
    ht haitian creole,haitian; hu hungarian; hy armenian; id indonesian; is icelandic; it italian;
    ja japanese; jw javanese,jv; ka georgian; kk kazakh; km khmer; kn kannada; ko korean; la latin;
    lb luxembourgish,letzeburgesch; ln lingala; lo lao; lt lithuanian; lv latvian; mg malagasy;
    mi maori; mk macedonian; ml malayalam; mn mongolian; mr marathi; ms malay; mt maltese;
    my burmese,myanmar; ne nepali; nl dutch,flemish; nn nynorsk; no norwegian,nb; oc occitan;
    pa punjabi,panjabi; pl polish; ps pashto,pushto; pt portuguese;
    ro romanian,moldavian,moldovan; ru russian; sa sanskrit; sd sindhi; si sinhala,sinhalese;
    sk slovak; sl slovenian; sn shona; so somali; sq albanian; sr serbian; su sundanese; sv swedish;
    sw swahili; ta tamil; te telugu; tg tajik; th thai; tk turkmen; tl tagalog,filipino,fil;
    tr turkish; tt tatar; uk ukrainian; ur urdu; uz uzbek; vi vietnamese; yi yiddish; yo yoruba;
    yue cantonese; zh chinese,mandarin,cmn
"""
_CODES = {
    spelling: code
    for code, _, spellings in (entry.strip().partition(" ") for entry in _SPELLINGS.split(";"))
    for spelling in spellings.split(",")
}
# A language, then any of a script, a region and a locale's encoding: zh-hant-tw, pt_br.utf-8.
_TAG = re.compile(r"([a-z]{2,3})([-_][a-z]{4})?([-_]([a-z]{2}|\d{3}))?(\.[\w-]+)?")


def language_code(language: str) -> str:
    """From a code, a tag, a name or a token, in any case. What is none of them stays as it is."""
    spelling = language.strip().lower().removeprefix("<|").removesuffix("|>")
    if tag := _TAG.fullmatch(spelling):
        spelling = tag[1]
    return _CODES.get(spelling, spelling)
