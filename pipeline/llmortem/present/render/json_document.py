"""Blocks of text as one JSON document."""

import json
from datetime import datetime
from typing import Any

from llmortem.present.views.document import Block


def as_json(blocks: list[Block]) -> str:
    document = {
        "headline": blocks[0].heading if blocks else "",
        "incidents": [block.incident for block in blocks if block.incident],
        "sections": [{"heading": block.heading, "tone": block.tone, "items": _items(block)} for block in blocks],
    }
    return json.dumps(document, indent=1, default=datetime.isoformat)


def _items(block: Block) -> list[dict[str, Any]]:
    """A line without a label continues the one above it."""
    items, label = [], None
    for item in block.items:
        label = None if item.label == "-" else item.label or label
        items.append({"label": label, "text": item.text, "source": item.source or None})
    return items
