"""TensorBoard's Custom Scalars tab, arranged by the questions that a user asks."""

import re
from collections.abc import Collection
from typing import Any

from lightning_vp.reporting.reading import band_tags

_SCHEDULE = "[^/]+"
# question: {chart: (tags, whether each also gets a chart with its 95% band)}
_QUESTIONS = {
    "1. Is the model memorising, and since when?": {
        "Held-out and training loss": ("vp_loss/(heldout|train)", False),
        "Abnormality (above 0: memorised)": ("vp_abnormality/(dataset|batch)", False),
        "Step at which memorisation set in": ("vp_abnormality/onset", False),
    },
    "2. Is the minimum sharp?": {
        "Sharpness": (f"vp_sharpness/{_SCHEDULE}", True),
        "Penalty: held-out minus training sensitivity": (f"vp_penalty/{_SCHEDULE}/signed", True),
        "Top Hessian eigenvalue": ("vp_hessian/top_eigenvalue", False),
    },
    "3. Is the data bad?": {
        "Chance of so high a loss, log10 (below -3: bad)": ("vp_abnormality/log10_p/high|vp_watch/log10_p", False),
        "Batches flagged or skipped so far": ("vp_(watch|skip)/count", False),
    },
    "4. Which run has the smaller gap?": {
        "Bound (it ranks runs, and is far above the gap)": (f"vp_bound/{_SCHEDULE}", False),
        "Sensitivity to virtual noise": (f"vp_sensitivity/{_SCHEDULE}/debiased", False),
        "Information": (f"vp_information/{_SCHEDULE}(/sgd_proxy)?", False),
    },
    "5. How noisy is the gradient?": {
        "Noise scale, in samples": ("vp_gradient/noise_scale", True),
        "Lower limit of the noise scale, where no more is known": ("vp_gradient/noise_scale/at_least", False),
        "Deviation from the held-out gradient": (f"vp_deviation/{_SCHEDULE}/debiased", False),
    },
    "6. What does it cost?": {"Share of the wall time": ("vp_overhead/fraction", False)},
}


def layout_for(tags: Collection[str]) -> dict[str, dict[str, list[Any]]]:
    """Return a layout with a chart for each figure that has been logged, and none that would be empty."""
    layout: dict[str, dict[str, list[Any]]] = {}
    for question, charts in _QUESTIONS.items():
        for title, (pattern, banded) in charts.items():
            expression = re.compile(rf"({pattern})(/optimizer_\d+)?")
            shown = sorted(filter(expression.fullmatch, tags))
            bands = {tag: edges for tag in shown if banded and (edges := band_tags(tag)) and edges[0] in tags}
            if shown and not len(shown) == len(bands) == 1:
                layout.setdefault(question, {})[title] = ["Multiline", [f"^{re.escape(tag)}$" for tag in shown]]
            for tag, edges in bands.items():
                name = tag.partition("/")[2].replace("/signed", "")
                layout.setdefault(question, {})[f"{title} ({name}, 95% band)"] = ["Margin", [tag, *edges]]
    return layout
