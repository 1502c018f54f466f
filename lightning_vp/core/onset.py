"""The onset of memorisation, from repeated looks at how abnormally low the training set's loss is."""

import math
from dataclasses import dataclass

FALSE_ALARM_RATE = 0.05


@dataclass
class OnsetDetector:
    """Finds the first step of the current unbroken run of significant looks, once that run has two.

    The k-th look is tested at 0.05/(k(k+1)). Those levels sum to 0.05, which bounds the chance of any false onset
    however many looks there are and however they are correlated.
    """

    looks: int = 0
    last_step: int = -1
    run_start: int = 0
    run_length: int = 0
    batch_scores: float = 0.0
    batches: int = 0

    def look(self, step: int, log_p_low: float, batch_score: float | None) -> None:
        """Add a look: ln P(a loss as low as the training set's), and the normal score of the current batch."""
        if step == self.last_step:
            return
        self.looks, self.last_step = self.looks + 1, step
        if log_p_low >= math.log(FALSE_ALARM_RATE / (self.looks * (self.looks + 1))):
            self.run_length, self.batch_scores, self.batches = 0, 0.0, 0
            return
        if not self.run_length:
            self.run_start = step
        self.run_length += 1
        if batch_score is not None:
            self.batch_scores, self.batches = self.batch_scores + max(-5.0, min(batch_score, 5.0)), self.batches + 1

    def onset(self, samples_repeat: bool, batch_share: float) -> int | None:
        """Return the onset, if there is one.

        Args:
            samples_repeat: whether the training set is known to come round again. If not, as with a stream, the
                batches must be abnormally low too, which batches of new samples never are.
            batch_share: n/(n+N), the correlation between batch scores that share one held-out set.
        """
        spread = math.sqrt(self.batches * (1 + (self.batches - 1) * batch_share))
        return self.run_start if self.run_length >= 2 and (samples_repeat or self.batch_scores > 2.5 * spread) else None
