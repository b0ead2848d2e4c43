"""The state that a layer keeps between the chunks of a stream."""

from typing import Any, NamedTuple


class LayerState(NamedTuple):
    """One layer's cache of earlier chunks. The default is the start of a stream."""

    keys: Any = None  # [batch, heads, cached frames, head_size]
    values: Any = None
    conv: Any = None  # [batch, left_context, channels], or the language head's sums


State = tuple[LayerState, ...]
