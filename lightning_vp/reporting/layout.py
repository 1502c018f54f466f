"""TensorBoard's Custom Scalars tab, arranged by the questions that a user asks."""

import re
from collections.abc import Collection
from typing import Any

from lightning_vp.reporting.reading import band_tags
from lightning_vp.reporting.tags import Catalogue


def layout_for(catalogue: Catalogue, tags: Collection[str]) -> dict[str, dict[str, list[Any]]]:
    """Return a layout with a chart for each figure that has been logged, and none that would be empty."""
    charts: dict[tuple[str, str], list[str]] = {}
    for family in catalogue.families:
        if family.chart and (shown := sorted(filter(family.matches, tags))):
            charts.setdefault(family.chart, []).extend(shown)
    layout: dict[str, dict[str, list[Any]]] = {}
    for (question, title), shown in sorted(charts.items(), key=lambda item: item[0][0]):
        bands = {tag: edges for tag in shown if (edges := band_tags(tag))[0] in tags}
        if not len(shown) == len(bands) == 1:
            layout.setdefault(question, {})[title] = ["Multiline", [f"^{re.escape(tag)}$" for tag in shown]]
        for tag, edges in bands.items():
            name = f": {tag.partition('/')[2]} only" * (len(shown) > 1)
            layout.setdefault(question, {})[f"{title}{name}, with its 95% band"] = ["Margin", [tag, *edges]]
    return layout
