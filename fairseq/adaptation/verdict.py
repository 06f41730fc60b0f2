"""Whether an adapter is better than its parent, in the words of the log and of the report."""

from typing import NamedTuple

from fairseq.adaptation.record import BEFORE, AdaptationRecord
from fairseq.evaluation.comparison import SIGNIFICANCE_LEVEL

_MIN_RELIABLE_TEST_SIZE = 100


class Verdict(NamedTuple):
    is_better: bool
    headline: str
    details: str


def compute_verdict(record: AdaptationRecord) -> Verdict:
    """An adapter is better only if its chrF on the test set is significantly higher."""
    before, after, test_size = record.before, record.after, len(record.sources)
    gain, p_value = after.chrf - before.chrf, after.p_values[BEFORE]["chrf"]
    is_significant = p_value < SIGNIFICANCE_LEVEL
    is_better = is_significant and gain > 0
    details = [
        f"chrF is {before.chrf:.1f} without it and {after.chrf:.1f} with it ({gain:+.1f}) "
        f"on {test_size:,} held-out sentences."
    ]
    if not record.adapter_update:
        details.append("Training never lowered the validation loss, so the adapter changes nothing.")
        details.append("Check that the corpus is aligned and in these languages, or try a lower --lr.")
    elif is_significant:
        details.append(f"The difference is statistically significant (p = {p_value:.3f}).")
    else:
        details.append(f"A difference of this size could be chance (p = {p_value:.3f}).")
    if record.adapter_update and test_size < _MIN_RELIABLE_TEST_SIZE:
        details.append("The test set is small, so the scores are imprecise; a larger corpus gives a larger one.")
    comparison = "better" if is_better else "worse" if is_significant else "no better"
    return Verdict(is_better, f"The adapter is {comparison} than the model alone.", " ".join(details))
