"""Groups parameters into few enough layers to read."""

from collections.abc import Sequence

MAX_LAYERS = 32


def layers_of(names: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of the parameters in each of at most 32 layers, by the layer's name.

    A layer is the module that owns a parameter. Where those are too many, names are cut to the greatest depth that
    fits. Where that leaves fewer than eight, neighbours one level down are joined as `first..last`.
    """
    paths = [name.split(".")[:-1] or [name] for name in names]
    coarser: dict[str, list[int]] = {}
    for depth in range(1, max(map(len, paths)) + 1):
        layers: dict[str, list[int]] = {}
        for index, path in enumerate(paths):
            layers.setdefault(".".join(path[:depth]), []).append(index)
        if len(layers) > MAX_LAYERS:
            return coarser if len(coarser) >= MAX_LAYERS // 4 else _joined(layers)
        coarser = layers
    return coarser


def _joined(layers: dict[str, list[int]]) -> dict[str, list[int]]:
    names, width = list(layers), -(-len(layers) // MAX_LAYERS)
    runs = [names[start : start + width] for start in range(0, len(names), width)]
    return {
        run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}": [index for name in run for index in layers[name]]
        for run in runs
    }
