"""Per-sample values of a loss that is a ratio, as with padding or class weights.

If sample i has weight w_i and adds s_i to the numerator, the loss is L = Σs/Σw. The values L + (s_i − L·w_i)/w̄ have L
as their mean, and to first order their variance over n is that of a batch's loss. A sample's plain share, s_i/w̄, would
mostly measure its length.

The parts of n samples are a matrix with n columns. Its first row is what needs no weights, and each ratio adds a row
of s and a row of w.
"""

from torch import Tensor


def sample_losses(parts: Tensor, reference: Tensor | None = None) -> Tensor:
    """Return one value per sample, with L and w̄ taken from the parts `reference`, or from `parts` themselves."""
    if len(parts) == 1:
        return parts[0]
    totals = (parts if reference is None else reference)[1:]
    # A loss that is not finite must not spread to the other samples.
    means = totals.nan_to_num(0.0, 0.0, 0.0).mean(1, keepdim=True)
    weight = means[1::2].where(means[1::2] != 0, 1.0)
    ratio = means[::2] / weight
    return parts[0] + (ratio + (parts[1::2] - ratio * parts[2::2]) / weight).sum(0)
