# A model saves its own copy of these rules, so a change here never alters an existing model's scores.
# Raise `version` with any change. The keys are described in docs/text.md.
# The per-language entries are model-written and have not been checked by speakers.
name: standard
version: 3

markers: [cs, p, pause, long pause, short pause, silence, sil, noise, background noise, music, applause, laugh, laughs,
  laughter, cough, coughs, breath, inaudible, unintelligible, unk, disfluency, unclear]

# Ewe words start with these (Éƒe), although their Windows-1252 bytes are also valid UTF-8 (Ƀe).
not_mojibake: [Èƒ, Éƒ, Òƒ, Óƒ]

shared:
  folds: {"ɛ": "εԑ", "ɔ": "ↄͻ", "g": "ɡ", "ə": "ǝә"}
  apostrophe_ends: ".*ng"
  tone_letters: "˖˗꞊꞉˥˦˧˨˩˹˺˻˼"  # Unicode classifies these as symbols.
  compatibility_forms: '[\uFB50-\uFDFF\uFE70-\uFEFC]+'  # Arabic presentation forms.
  replacements: {"\u0640": ""}  # Tatweel.

languages:
  ada: &open_vowels {letters: "ɛɔ", typed: {"ɛ": "3", "ɔ": ")"}}
  atw: *open_vowels
  fat: *open_vowels
  nzi: *open_vowels
  twi: *open_vowels
  dga: &open_vowels_and_eng {letters: "ɛɔŋ", typed: {"ɛ": "3", "ɔ": ")"}, folds: {"ŋ": "ƞη"}}
  gaa: *open_vowels_and_eng
  gjn: *open_vowels_and_eng
  kri: *open_vowels_and_eng
  lxn: *open_vowels_and_eng
  maw: *open_vowels_and_eng
  men: *open_vowels_and_eng
  wlx: *open_vowels_and_eng
  xon: *open_vowels_and_eng
  dag:
    <<: *open_vowels_and_eng
    letters: "ɛɔŋɣʒ"
    folds: {"ŋ": "ƞη", "ɣ": "γ", "ʒ": "ӡȝ"}
    apostrophe_ends: ".*[^aeiouɛɔ]"
  ewe:
    <<: *open_vowels_and_eng
    letters: "ɖɛƒɣŋɔʋ"
    marks: "\u0300\u0301\u0302\u0303\u030c"
    folds: {"ŋ": "ƞη", "ɖ": "ðđ", "ɣ": "γ", "ʋ": "υ"}
  gur: &lax_vowels
    <<: *open_vowels_and_eng
    letters: "ɛɔŋɩʋə"
    marks: "\u0300\u0301\u0303"
    folds: {"ŋ": "ƞη", "ɩ": "ι", "ʋ": "υ"}
  xsm: *lax_vowels
  kus: {<<: *lax_vowels, apostrophe_ends: ".*[aeiouɛɔʋ]"}
  tem: {<<: *open_vowels_and_eng, letters: "ɛɔŋəʌ"}

  kik: &tilde_vowels {letters: "ĩũ", folds: {"ĩ": "īïîĭíìǐ", "ũ": "ūûűŭüúùǔ"}}
  mer: *tilde_vowels
  kln: &plain {letters: ""}
  luo: *plain
  swh: *plain
  sna: {letters: "", apostrophe_ends: ""}

  hau: {letters: "ɓɗƙƴ", apostrophe_ends: "", apostrophe_starts: "y.*"}
  ibo:
    letters: "ịọụṅ"
    marks: "\u0300\u0301\u0304"
    folds: {"\u0323": "\u0329", "ṅ": "ñ"}
    apostrophe_ends: "n"
  yor: {letters: "ẹọṣ", marks: "\u0300\u0301\u0304", folds: {"\u0323": "\u0329", "ṣ": "șş"}, apostrophe_ends: ""}
  pcm: {letters: "ẹọ", marks: "\u0300\u0301", apostrophe_ends: ""}
  wol: {letters: "àãéëñŋó", folds: {"ŋ": "ƞη"}, apostrophe_ends: ""}

  # Clicks typed as ASCII. They start a syllable, so an exclamation mark after a word is still punctuation.
  naq: &clicks
    replacements:
      '(?:\|\||//)(?=[\p{L}''])': "ǁ"
      '[|/](?=[\p{L}''])': "ǀ"
      '!(?=[\p{L}''])': "ǃ"
      '[#≠‡=](?=[\p{L}''])': "ǂ"
  hgm: *clicks
  ktz: *clicks
  nmn: *clicks
  ngh: *clicks
  knw: *clicks
  vaj: *clicks
  xuu: *clicks

  en: {letters: "", apostrophe_ends: ""}
  fra: {letters: "àâæçéèêëîïôœùûüÿ", apostrophe_ends: ""}
