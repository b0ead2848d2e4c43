"""The released DONDO checkpoints. Their files record neither languages nor prefix, so they are identified by name."""

import re
from pathlib import Path

from dondo.text.languages import DONDO_IDS

HUB_OWNER = "KhayaAI"
# Each is KhayaAI/w2v-bert-<suffix>, and its suffix lists its languages.
MONOLINGUAL_SUFFIXES = (
    *("ada", "dga", "en", "fat", "fra", "gaa", "gjn", "hau", "kus", "lxn", "maw"),
    *("men", "mer", "nzi", "pcm", "sna", "tem", "wlx", "wol", "xon", "xsm"),
)
REGIONAL_SUFFIXES = (
    "ada_ewe_fat_fra_gaa_nzi_twi_en",
    "gjn_maw_gur_dag_dga_kus_lxn_wlx_xon_xsm_en",
    "kri-men-tem-en",
    "hau_pcm_wol_en_fra",
    "kik_mer_sna_en_fra",
)
REGIONAL_PREFIX_FRAMES = (1, 4)  # According to the model card, and to a copy of the official demo.


def get_released_languages(directory: Path) -> dict[str, int]:
    """Prefix ids by language code for a released checkpoint, in the Hub cache or a directory of its name; else {}."""
    for path in (directory.absolute(), directory.resolve()):
        match = re.search(rf"(?:/|{HUB_OWNER}(?:--|_+))w2v-bert-([\w-]+)(?:/snapshots/\w+)?$", path.as_posix(), re.I)
        if match and (suffix := match[1].lower()) in MONOLINGUAL_SUFFIXES + REGIONAL_SUFFIXES:
            return {code: DONDO_IDS[code] for code in re.split("[_-]", suffix)}
    return {}
