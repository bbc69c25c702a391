"""Says which nodes a GPU leaves to the CPU. This imports nothing that knows ONNX."""

import re
from collections import defaultdict
from collections.abc import Iterable


def summarize(reasons: Iterable[str]) -> str:
    """Each operator and cause once, with its first node and its count, commonest first."""
    alike = defaultdict[str, list[str]](list)
    for reason in reasons:
        alike[re.sub(r"""(['"]).*?\1""", "", reason)].append(reason)  # whatever their names are
    groups = sorted(alike.values(), key=len, reverse=True)
    return "; ".join(f"{own[0]} ({len(own):,} node{'s' * (len(own) > 1)})" for own in groups)
