"""The reader's words for the names in our files, and what each term means."""

import re
from collections.abc import Iterable

_NAMES = {
    "image_auroc": "image AUROC",
    "pixel_auroc": "pixel AUROC",
    "f1_max": "F1-max",
    "aupimo": "AUPIMO",
    "false_alarm_rate": "false alarms",
    "escape_rate": "escapes",
    "escapes_at_false_alarm_rate": "escapes at equal false alarms",
    "mistakes": "escapes plus false alarms",
    "catch_rate": "defects caught",
    "gaussian_blur": "blur (Gaussian)",
    "gaussian_noise": "sensor noise (Gaussian)",
    "grad_cam": "Grad-CAM",
    "anomaly_map": "heat map",
    "linf": "largest change of a pixel",
    "l2": "total change",
    "ssim": "SSIM",
    "dar": "DAR",
}
_ENDINGS = {"_gap_share": ", share of the clean figure lost", "_gap": ", clean less shifted"}
_MEANINGS = {
    "escapes at equal false alarms": "the defects that pass once the threshold is moved to reject the same share of "
    "good test parts for every model. It compares models fairly, but no line could set it",
    "escapes": "the share of defective parts that pass",
    "false alarms": "the share of good parts that are rejected",
    "±": "half the 95% interval of the mean over seeds. It leaves out the chance in the test images, which all seeds "
    "share",
    "threshold": "the score above which a part is rejected",
    "image AUROC": "how often a defective part scores above a good one; 1 is perfect and 0.5 is guessing",
    "pixel AUROC": "how often a defective pixel scores above a good one; 1 is perfect",
    "AUC-sPRO": "how much of each defect the heat map covers while it flags no more than the share of good pixels "
    "after the @; 1 is perfect",
    "AUPIMO": "how much of each image's defect is found while only 1 to 10 in 100,000 pixels of good parts are "
    "flagged; 1 is perfect",
    "F1-max": "the best balance that any threshold gives between catching defects and being right about rejects; 1 is "
    "perfect. It depends on the share of defects in the test",
    "average precision": "the share of rejects that are real defects, averaged over thresholds; 1 is perfect. It "
    "depends on the share of defects in the test",
    "pooled": "one model from all sites' images in one place, which federating avoids",
    "seeds": "repeats of a run, with the images dealt to the sites afresh",
    "ε": "epsilon, the privacy budget; the smaller it is, the less any one image can show in the model",
    "federated_coreset": "the sites' samples of good parts are merged, with no defence",
    "kmeans": "the sites' samples of good parts are clustered, with no defence",
    "fedavg": "the sites' samples of good parts are averaged, with no defence",
    "robust": "a look counts as good only if several sites, or the site itself, have seen it",
    "zscore": "sites that send something unlike the others are left out",
    "gaussian": "a model of how good parts vary, which holds no sample of any one part",
    "lessons": "what one site's defective parts looked like, shared with the others",
    "head": "a small network that the sites train together to know their defects",
    "classifier": "a plain model that is trained to tell good photos from defective ones",
    "inner_product": "sites send the opposite of what the honest ones have learned",
    "plant_defects": "a site passes defective parts off as good",
    "plant_only": "a site sends nothing but defects, as if they were good",
    "flood": "a site sends as much junk as it may",
    "severity": "how strongly an image is disturbed, from 1 to 5",
    "SSIM": "how alike two heat maps look; 1 is the same",
    "DAR": "the share of all inputs that are handled rightly at one threshold",
    "Jain's index": "1 when all do equally well, and lower the more they differ",
}


def plain(name: str) -> str:
    """A metric, shift or method of ours, as a reader would call it."""
    for ending, words in _ENDINGS.items():
        if name.endswith(ending):
            return plain(name.removesuffix(ending)) + words
    return _NAMES.get(name) or name.replace("auc_spro_", "AUC-sPRO@").replace("_", " ")


class Glossary:
    """For one page, so that each term is explained once."""

    def __init__(self) -> None:
        self._left = dict(_MEANINGS)

    def new_in(self, texts: Iterable[str]) -> dict[str, str]:
        text = " ".join(" ".join(texts).split())
        found = [term for term in self._left if re.search(rf"(?<!\w){re.escape(term)}(?!\w)", text)]
        return {term: self._left.pop(term) for term in found}
