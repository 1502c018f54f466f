"""The onset of memorisation, from repeated looks at how abnormally low the training set's loss is."""

import math
from dataclasses import dataclass

FALSE_ALARM_RATE = 0.05
#: The level stops falling here, or denser looks would lose an onset that sparse ones find.
_LEAST_LEVEL = 5e-4


@dataclass
class OnsetDetector:
    """Follows the unbroken run of looks with p < 0.05. It counts once two of them are significant.

    The k-th look is significant at 0.05/(k(k+1)), which would bound the chance of any false onset by 0.05 even if one
    look were enough. The onset lies after the look before the run, and no later than the first significant one.
    """

    looks: int = 0
    last_step: int = -1
    run_start: int = 0
    run_length: int = 0
    batch_scores: float = 0.0
    batches: int = 0
    before: int = 0

    def look(self, step: int, log_p_low: float, batch_score: float | None) -> None:
        """Add a look: ln P(a loss as low as the training set's), and the normal score of the current batch."""
        if step == self.last_step:
            return
        self.looks, self.last_step = self.looks + 1, step
        if log_p_low >= math.log(FALSE_ALARM_RATE):
            self.run_length, self.batch_scores, self.batches, self.before = 0, 0.0, 0, step
        if log_p_low >= math.log(max(FALSE_ALARM_RATE / (self.looks * (self.looks + 1)), _LEAST_LEVEL)):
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
