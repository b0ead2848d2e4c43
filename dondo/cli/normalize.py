"""dondo normalize"""

import sys

from dondo.cli import options
from dondo.errors import DondoError


def command(language: options.Language = None, policy: options.Policy = None) -> None:
    """Apply text normalization to each line of standard input."""
    from dondo.text.policy import STANDARD_POLICY, load_policy

    normalizer = load_policy(policy or STANDARD_POLICY)
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as lines:
            for line in lines:
                print(normalizer.normalize(line, language))
    except UnicodeDecodeError:
        raise DondoError("The input is not UTF-8 text. Save it again as UTF-8.") from None
